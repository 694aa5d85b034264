"""A second S3 server, which is really killed and restarted. It needs SeaweedFS' `weed` on PATH."""

import shutil
import socket
import subprocess

import pytest

from smdebug_lite.cli import main
from smdebug_lite.core import environment
from smdebug_lite.storage.s3.store import PART_BYTES
from smdebug_lite.trials import create_trial
from tests.aws import aws_variables
from tests.capture.toy_hook import ToyHook
from tests.s3.conftest import Bucket
from tests.s3.test_recording import EVERY_STEP, assert_whole, train
from tests.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("weed"), reason="needs weed")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_a_restart_of_the_server_loses_nothing(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    ports = {
        f"{part}.port{grpc}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for grpc in ("", ".grpc")
    }
    command = [
        "weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={tmp_path / 'data'}",
    ]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.preStopSeconds=0"]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    for name, value in aws_variables(ports["s3.port"]).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(environment.SPOOL_DIR, str(tmp_path / "spools"))

    def start():
        server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)

        def is_up():
            assert server.poll() is None
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

        wait_until(is_up)
        return server

    server = start()
    try:
        address = Bucket().run
        with ToyHook(address, **EVERY_STEP) as hook:
            train(hook, 600)
            create_trial(address, wait=60).wait_for_steps([598], timeout=200)
            server.kill()
            server.wait()
            train(hook, 600)
            train(hook, 1, size=PART_BYTES // 2)
            server = start()
        assert main(["sync"]) == 0
        assert_whole(address, 1201)
        assert main(["verify", address]) == 0
    finally:
        server.kill()
        server.wait()
