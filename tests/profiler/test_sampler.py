import os
import shutil
import statistics
import subprocess
import sys
import threading
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.profiler import sampler
from smdebug_lite.profiler.host_counters import (
    KernelFile,
    LinuxCounters,
    PsutilCounters,
    _counts_own_traffic,
    find_cpu_limit,
    host_counters,
)
from smdebug_lite.profiler.sampler import next_sample_us
from tests.profiler.helpers import readings_in, wait_until
from tests.scripts import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figures")


@given(st.sampled_from([100, 200, 500, 1000, 5000, 60000]), st.lists(st.integers(0, 300_000)))
def test_late_samples_do_not_move_later_ones(interval_ms, delays_us):
    start_us = last_us = 1_700_000_000_000_123
    for delay_us in delays_us:
        due_us = next_sample_us(start_us, interval_ms * 1000, last_us)
        assert (due_us - start_us) % (interval_ms * 1000) == 0
        assert 0 < due_us - last_us <= interval_ms * 1000 + 30_000
        last_us = due_us + delay_us


@on_linux
def test_a_busy_thread_shows_as_a_busy_core(configure, start, run):
    configure()
    core, done = max(os.sched_getaffinity(0)), threading.Event()

    def spin():
        os.sched_setaffinity(0, {core})
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    profiler = start()
    try:
        wait_until(lambda: run.exists() and len(readings_in(run, "MemoryUsedPercent")) >= 5)
        profiler.close()
    finally:
        done.set()
        thread.join()
    readings = readings_in(run)
    busy = [r.value for r in readings if (r.name, r.dimension) == (f"cpu{core}", "CPUUtilization")]
    assert statistics.median(busy) > 70
    assert {r.type for r in readings} >= {"cpu", "memory", "network", "process"}
    assert all(0 <= r.value <= 100 for r in readings if r.type in ("cpu", "memory"))


def test_a_job_shorter_than_the_interval_gets_one_sample(configure, start, run):
    configure({"ProfilingIntervalInMilliseconds": 60000})
    profiler = start()
    time.sleep(1)
    profiler.close()
    assert len(readings_in(run, "MemoryUsedPercent")) == 1


def test_the_process_tree_includes_a_child():
    source = """if True:
        import time
        held = bytearray(b"x" * 200_000_000)
        print(flush=True); input()
        began = time.process_time()
        while time.process_time() < began + 0.5: pass
        print(flush=True); input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as child:
        child.stdout.readline()
        tree, own_s = sampler.ProcessTree(), time.process_time()
        child.stdin.write(b"\n")
        child.stdout.readline()
        own_s = time.process_time() - own_s
        values = dict(tree.read(elapsed_s=2))
        child.stdin.write(b"\n")
    assert values[sampler.PROCESS_CPU] == pytest.approx(100 * (0.5 + own_s) / 2, abs=5)
    assert values[sampler.PROCESS_RSS] - psutil.Process().memory_info().rss > 190e6
    assert dict(tree.read(elapsed_s=2))[sampler.PROCESS_RSS] < values[sampler.PROCESS_RSS] - 190e6


@on_linux
def test_a_peers_cores_and_memory_count_once(tmp_path):
    """The peer is our parent here: a process of its own stands for this rank."""
    source = """if True:
        import os, psutil
        from smdebug_lite.profiler import sampler
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        peers = [os.getppid(), os.getppid(), os.getpid(), 2**22 + 1]
        cpu, *_, tree = (make() for make in sampler.gauge_makers(peers))
        family = [psutil.Process(os.getppid())]
        family += family[0].children(recursive=True)
        ours = dict(tree.read(elapsed_s=99))[sampler.PROCESS_RSS]
        print(len(cpu._cores), ours - sum(p.memory_info().rss for p in family))"""
    cores, excess = map(int, run_script(tmp_path, source)[0].split())
    assert cores == len(os.sched_getaffinity(0)) and abs(excess) < 10e6


@on_linux
def test_the_counts_from_proc_lie_between_two_of_psutils():
    def counts(source, per_second):
        cores = source.core_times()[0][2] / per_second
        return [cores, source.memory()[1]]

    def own_traffic():
        cards = psutil.net_io_counters(pernic=True).items()
        own = [io for name, io in cards if _counts_own_traffic(name.encode())]
        return [sum(io.bytes_recv for io in own), sum(io.bytes_sent for io in own)]

    def real_disks():
        disks = psutil.disk_io_counters(perdisk=True).items()
        real = [io for name, io in disks if os.path.exists(f"/sys/block/{name}/device")]
        rows = [(io.read_count + io.write_count, io.read_bytes, io.write_bytes) for io in real]
        return [sum(column) for column in zip(*rows, strict=True)]

    linux, portable = LinuxCounters(), PsutilCounters()
    before = counts(portable, 1) + own_traffic() + real_disks()
    ours = [*counts(linux, os.sysconf("SC_CLK_TCK")), *linux.network(), *linux.disks()]
    after = counts(portable, 1) + own_traffic() + real_disks()
    for low, value, high in zip(before, ours, after, strict=True):
        assert low - 1e-3 <= value <= high + 1e-3


@on_linux
def test_a_kernel_file_of_many_pages_is_read_whole():
    assert KernelFile("/proc/self/smaps").read().count(b"\nRss:") > 50


def test_a_count_that_falls_gives_no_rate():
    counts = iter([(100, 100), (150, 0), (150, 30)])
    rates = sampler.Rates(counts.__next__, (sampler.RECEIVED, sampler.SENT))
    assert rates.read(elapsed_s=0.5) == [(sampler.RECEIVED, 100)]
    assert rates.read(elapsed_s=2) == [(sampler.RECEIVED, 0), (sampler.SENT, 15)]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_traffic_is_counted_once():
    """In a network namespace of its own, with a link that is stacked on another."""
    private = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
    setup = (
        "mount -t sysfs sysfs /sys && ip link add name pod type veth peer name far && "
        "ip link add link pod name stacked type macvlan"
    )
    if not shutil.which("unshare") or subprocess.run([*private, setup]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    program = (
        "from smdebug_lite.profiler.host_counters import _counts_own_traffic as counts; "
        "print(*filter(counts, b'lo stacked pod unlisted'.split()))"
    )
    command = [*private, f'{setup} && "$0" -c "$1"', sys.executable, program]
    assert subprocess.check_output(command, text=True) == "b'pod' b'unlisted'\n"


def cgroup_v2(folder):
    """The job's group has a loose memory limit, and its parent the limits that bind."""
    mount = str(folder / "c g").replace(" ", r"\040")
    write_files(
        folder,
        {
            "proc/cgroup": "0::/pod/job",
            "proc/mountinfo": f"1 0 0:1 / / rw - xfs a rw\n2 1 0:2 / {mount} rw - cgroup2 x rw",
            "c g/pod/job/cpu.max": "max 100000",
            "c g/pod/job/memory.max": 900_000,
            "c g/pod/cpu.max": "50000 100000",
            "c g/pod/cpu.stat": "usage_usec 1000000\nuser_usec 5",
            "c g/pod/memory.max": 400_000,
            "c g/pod/memory.current": 300_000,
            "c g/pod/memory.stat": "anon 7\nactive_file 9\ninactive_file 200000",
        },
    )
    return {"c g/pod/cpu.stat": "usage_usec 1800000"}


def cgroup_v1(folder):
    """As in Docker, which mounts the container's own group as the top."""
    mounts = [
        f"2 1 0:2 /docker/abc {folder / name} rw shared:1 - cgroup cgroup rw,{name}"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    ]
    write_files(
        folder,
        {
            "proc/cgroup": "5:cpuset:/\n4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
            "proc/mountinfo": "\n".join(mounts),
            "cpu,cpuacct/cpu.cfs_quota_us": 25_000,
            "cpu,cpuacct/cpu.cfs_period_us": 50_000,
            "cpu,cpuacct/cpuacct.usage": 10**9,
            "memory/memory.limit_in_bytes": 400_000,
            "memory/memory.usage_in_bytes": 300_000,
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200000",
        },
    )
    return {"cpu,cpuacct/cpuacct.usage": 18 * 10**8}


def cgroup_v2_among_other_mounts(folder):
    """Another group is mounted first, and the job's own mount hides an earlier one."""
    later, mount = cgroup_v2(folder), str(folder / "c g").replace(" ", r"\040")
    tops = [("/other", folder / "other"), ("/pod", mount), ("/", mount)]
    mounts = [f"2 1 0:2 {root} {place} rw - cgroup2 x rw" for root, place in tops]
    files = {"proc/mountinfo": "\n".join(["garbled", *mounts]), "other/memory.max": 1}
    write_files(folder, {**files, "proc/cgroup": "garbled\n0::/pod/job"})
    return later


@pytest.mark.parametrize("lay_out", [cgroup_v1, cgroup_v2, cgroup_v2_among_other_mounts])
def test_use_is_measured_against_the_cgroups_limits(tmp_path, lay_out):
    later = lay_out(tmp_path)
    cpu, memory = (
        kind(host_counters(), tmp_path / "proc") for kind in (sampler.Cpu, sampler.Memory)
    )
    write_files(tmp_path, later)
    assert dict(cpu.read(elapsed_s=2))[sampler.CPU] == pytest.approx(80)  # 0.8 s of 2 s * 0.5 cores
    assert memory.read(elapsed_s=2) == [(sampler.MEMORY, 25)]


def test_without_limits_use_is_measured_against_the_machine(tmp_path):
    cgroup_v1(tmp_path)
    unlimited = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}
    write_files(tmp_path, unlimited)
    assert find_cpu_limit(tmp_path / "proc") is None
    for proc in (tmp_path / "proc", tmp_path / "none"):
        [(_, percent)] = sampler.Memory(host_counters(), proc).read(elapsed_s=1)
        assert percent == pytest.approx(psutil.virtual_memory().percent, abs=5)
