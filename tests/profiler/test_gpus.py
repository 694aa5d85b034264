"""NVML is faked, function by function, with the signatures of the installed bindings."""

import inspect
import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from smdebug_lite.profiler.gpus import Gpus
from tests.profiler.helpers import readings_in, wait_until


class FakeNvml:
    """Three GPUs and a MIG slice. A handle is a number, from which the readings follow."""

    uuids = (b"GPU-aa11", "GPU-aa22", "GPU-bb33")
    users = 0
    nvmlMemory_v2 = pynvml.nvmlMemory_v2

    def nvmlInit(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount(self):
        return 3

    def nvmlDeviceGetHandleByIndex(self, index):
        return index

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return {"MIG-cc44": 9}[uuid]

    def nvmlDeviceGetUUID(self, handle):
        return self.uuids[handle]

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=[0, 50, 99][handle], memory=1)

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        reserved = 0 if version == pynvml.nvmlMemory_v2 else 0.5
        return SimpleNamespace(used=handle + reserved, total=10)

    def nvmlDeviceGetName(self, handle):
        return "A100"

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle):
        return {9: 1}[handle]

    def nvmlDeviceGetPowerUsage(self, handle):
        return 250_500

    def nvmlDeviceGetTemperature(self, handle, sensor):
        return 60 + handle

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, handle):
        return [0x1, 0x20, 0x2][handle]  # Idle; too hot; clocks set by the user.


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml())
    return sys.modules["pynvml"]


def gpu_values(dimension):
    readings = Gpus().read(elapsed_s=1)
    return {metric.name: value for metric, value in readings if metric.dimension == dimension}


@pytest.mark.parametrize(
    "visible, handles",
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("1gpu,+2", [1, 2]),
        ("1,0,1", []),
        ("0,MIG-gone,1", [0]),
        ("GPU-bb,GPU-aa11", [2, 0]),
        ("GPU-aa", []),
        ("MIG-cc44", [9]),
    ],
)
def test_only_the_jobs_gpus_are_read_under_the_jobs_numbers(nvml, monkeypatch, visible, handles):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_values("GPUMemoryUsedBytes") == {f"gpu{i}": h for i, h in enumerate(handles)}


def test_gpu_readings_reach_the_files(nvml, configure, start, run):
    configure()
    profiler = start()
    wait_until(lambda: run.exists() and readings_in(run))
    profiler.close()
    assert {r.dimension: r.value for r in readings_in(run, "gpu1")} == {
        "GPUUtilization": 50,
        "GPUMemoryUtilization": 10,
        "GPUMemoryUsedBytes": 1,
        "GPUPowerWatts": 250.5,
        "GPUTemperatureCelsius": 61,
        "GPUThrottled": 1,
    }
    assert nvml.users == 0
    assert gpu_values("GPUThrottled") == {"gpu0": 0, "gpu1": 1, "gpu2": 0}


def test_a_reading_that_nvml_cannot_give_is_missing_and_costs_no_other(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb,MIG-cc44")
    monkeypatch.delattr(FakeNvml, "nvmlDeviceGetPowerUsage")
    nvml.nvmlDeviceGetUUID = lambda handle: [b"\xf8", b"\xf8", b"GPU-bb"][handle].decode()
    assert gpu_values("GPUUtilization") == {"gpu0": 99}
    assert gpu_values("GPUPowerWatts") == {}
    assert gpu_values("GPUTemperatureCelsius") == {"gpu0": 62, "gpu1": 61}


@pytest.mark.parametrize(
    "own, peers, handles", [("2", ["GPU-bb", "0", ""], [2, 0]), ("", ["1", None], [1, 0, 2])]
)
def test_the_peers_gpus_follow_this_ranks_own(nvml, monkeypatch, own, peers, handles):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", own)
    readings = Gpus(peers).read(elapsed_s=1)
    assert [value for m, value in readings if m.dimension == "GPUMemoryUsedBytes"] == handles


def test_a_card_that_a_scheduler_has_barred_gets_no_number(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    nvml.nvmlDeviceGetHandleByIndex = {2: 2}.__getitem__
    assert gpu_values("GPUUtilization") == {"gpu0": 99}


def test_a_split_card_gives_its_slices_memory_and_its_own_heat(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    nvml.nvmlDeviceGetMaxMigDeviceCount = lambda handle: 7
    nvml.nvmlDeviceGetMigDeviceHandleByIndex = lambda handle, index: {(1, 3): 9}[handle, index]
    values = [
        gpu_values(f"GPU{d}") for d in ("MemoryUsedBytes", "TemperatureCelsius", "Utilization")
    ]
    assert values == [{"gpu0": 9}, {"gpu0": 61}, {}]


def test_old_and_new_drivers(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delattr(FakeNvml, "nvmlDeviceGetTemperature")
    nvml.nvmlDeviceGetTemperatureV = lambda handle, sensor: 0
    nvml.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(used=4, total=10)
    assert gpu_values("GPUTemperatureCelsius") == {"gpu0": 0}
    assert gpu_values("GPUMemoryUtilization") == {"gpu0": 40}


def test_unlike_cards_get_a_warning_while_their_order_is_in_doubt(nvml, monkeypatch, warned):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    Gpus()
    nvml.nvmlDeviceGetName = ["T4", "A100", "A100"].__getitem__
    for name, value in (("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), ("CUDA_VISIBLE_DEVICES", "GPU-bb")):
        with monkeypatch.context() as context:
            context.setenv(name, value)
            Gpus()
    assert warned == []
    Gpus()
    assert len(warned) == 1 and "CUDA_DEVICE_ORDER=PCI_BUS_ID" in warned[0]


def test_every_call_fits_the_real_bindings(nvml, monkeypatch):
    calls, get = {}, Gpus._get

    def noting(self, what, *args):
        calls[what] = args
        return get(self, what, *args)

    monkeypatch.setattr(Gpus, "_get", noting)
    nvml.nvmlDeviceGetMaxMigDeviceCount = lambda handle: 1
    for visible in ("0", "GPU-bb,MIG-cc44"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        Gpus().read(elapsed_s=1)
    assert len(calls) == 15
    for what, args in calls.items():
        inspect.signature(getattr(pynvml, f"nvmlDeviceGet{what}")).bind(*args)


def test_real_nvml_gives_readings_exactly_if_there_is_a_gpu():
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        count = 0
    assert len(gpu_values("GPUMemoryUsedBytes")) == count


@pytest.mark.parametrize(
    "users, peers, sampled",
    [
        ([[], [os.getpid()], [1]], [], ["gpu1"]),
        ([[5], [os.getpid()], [1]], [5], ["gpu0", "gpu1"]),
        ([[], [], [1]], [], []),
        ([[1], [1], []], [5], ["gpu0", "gpu1"]),  # In a container, the ids are another's.
    ],
)
def test_with_no_list_of_gpus_only_those_in_the_jobs_use_are_read(nvml, users, peers, sampled):
    running = [[], [], []]
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: running[handle]
    gpus = Gpus([None] * len(peers), peers)
    assert gpus.read(1) == []
    running[:] = [[SimpleNamespace(pid=pid) for pid in pids] for pids in users]
    assert sorted({metric.name for metric, _ in gpus.read(1)}) == sampled
