"""What S3 costs: the training thread's stall, a reader's requests, and a job's requests an hour.

The server is moto's, on loopback, so it shares the machine's cores with the job. Since a real one
would not, it runs at the lowest priority.
"""

from __future__ import annotations

import itertools
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.harness import ROOT, Remote, Settings, estimate, interleave, ratio, report

BUCKET = "s3://bench"
# A line of the server's log: the method, and the path with its query.
_REQUEST = re.compile(r"([A-Z]{3,6}) (/bench\S*) HTTP")


@contextmanager
def _server(settings: Settings) -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Points boto3, in child processes too, at a server. Gives a reader of its new requests."""
    import boto3

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "bench")
    variables |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    variables |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "SMDEBUG_SPOOL_DIR": f"{settings.folder}-spool",
    }
    log = Path(f"{settings.folder}.log")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        log.open("w") as output,
        log.open() as lines,
        mock.patch.dict(os.environ, variables, clear=True),
        subprocess.Popen(command, stdout=output, stderr=output) as server,
    ):
        try:
            os.setpriority(os.PRIO_PROCESS, server.pid, 19)
            while "Running on" not in log.read_text() and server.poll() is None:
                time.sleep(0.1)
            boto3.session.Session().client("s3").create_bucket(Bucket="bench")
            yield lambda: _REQUEST.findall(lines.read())
        finally:
            server.kill()


def s3_stall(settings: Settings) -> None:
    """The training thread's stall on saved steps of 100 MB, to S3 against a local folder."""
    runs, steps = itertools.count(), 16
    with _server(settings), Remote("benchmarks.torch_workloads") as job:
        local = job.turn("stall", "smdebug_lite", settings.folder, steps)
        contenders = {
            "local": local,
            "control": local,
            "S3": lambda: job.call("stall", "smdebug_lite", f"{BUCKET}/{next(runs)}", steps),
        }
        rows = interleave(contenders, settings.rounds(9))
    for name, results in rows.items():
        inside, whole, _ = (estimate(column).show("ms", 1, 1e3) for column in results.T)
        report(name, inside, f"the whole step takes {whole}")
    cost = ratio(rows["S3"], rows["local"])
    control = ratio(rows["control"], rows["local"]).show(digits=2)
    report("S3 against local", cost.show(digits=2), f"control {control}", cost.at_most(1.2))


def s3_reading(settings: Settings) -> None:
    """The requests and bytes for opening a finished run and reading one tensor of 1 MB."""
    from benchmarks.size_workloads import record
    from smdebug_lite.cli import main
    from smdebug_lite.storage.s3.store import client
    from smdebug_lite.trials import create_trial

    fetched: list[int] = []

    def count(http_response: object, parsed: dict[str, int], model: object, **_: object) -> None:
        name = getattr(model, "name", "")
        listing = len(getattr(http_response, "content", b"")) if name.startswith("List") else 0
        fetched.append(parsed.get("ContentLength", 0) if name == "GetObject" else listing)

    with _server(settings):
        client(True).meta.events.register("after-call.s3", count)
        for steps in (10, 1100):
            record(folder := f"{settings.folder}-{steps}", steps, 100, 16, 250_000)
            main(["sync", folder, f"{BUCKET}/{steps}"])
            fetched.clear()
            nbytes = create_trial(f"{BUCKET}/{steps}").tensor("large").value(0).nbytes
            figures = f"{len(fetched)} requests", f"{sum(fetched) / nbytes:.3f} x its bytes"
            report(f"{steps} steps of 100 tensors", *figures)


_WATCHED = """
import sys, time, torch, smdebug_lite
torch.distributed.init_process_group("gloo")
layers = [layer for _ in range(50) for layer in (torch.nn.Linear(16, 16), torch.nn.Tanh())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with smdebug_lite.watch(model, sys.argv[1]):
    for step in range(int(sys.argv[2])):
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        time.sleep(0.5)
        if step == 20 and not torch.distributed.get_rank():
            print("settled", flush=True)
    print("done", flush=True)
    time.sleep(1)
"""


def s3_traffic(settings: Settings) -> None:
    """Requests an hour under `watch`: two ranks on one host, at two steps a second."""
    script = Path(f"{settings.folder}.py")
    script.write_text(_WATCHED)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, str(script), f"{BUCKET}/run", str(20 + settings.rounds(240))]
    with _server(settings) as requests:
        variables = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as job:
            assert job.stdout and job.stdout.readline() == b"settled\n"
            requests()
            began = time.monotonic()
            job.stdout.readline()
            made, hours = requests(), (time.monotonic() - began) / 3600
    kinds = Counter(f"{method} {path.split('?')[0].split('/')[3:4]}" for method, path in made)
    for kind, number in sorted(kinds.items()):
        report(re.sub(r"[\[\]']", "", kind), f"{number / hours:.0f} an hour")


BENCHMARKS = [s3_stall, s3_reading, s3_traffic]
