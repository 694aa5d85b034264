"""Which rank samples for its host. tests/diagnosis/test_ranks.py has a real job's."""

import os
import subprocess
import sys

import pytest

from smdebug_lite.profiler import local_ranks, sampler, writer
from smdebug_lite.profiler.local_ranks import LocalRanks
from tests.profiler.helpers import readings_in, wait_until
from tests.scripts import ROOT


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(local_ranks, "LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(writer, "WAKE_EVERY_S", 0.02)


@pytest.fixture
def peer(run):
    """Another process, which is rank 4 of the job and sees GPU 3."""
    program = (
        "import sys, pathlib; from smdebug_lite.profiler.local_ranks import LocalRanks; "
        "LocalRanks(pathlib.Path(sys.argv[1]), 4).look(); print(flush=True); input()"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, run], env=env, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_the_sampler_is_given_every_local_ranks_process_and_gpus(
    configure, start, run, peer, monkeypatch
):
    given, makers, gpus = {}, sampler.gauge_makers, sampler.Gpus
    monkeypatch.setattr(
        sampler, "gauge_makers", lambda pids: makers(given.setdefault("pids", pids))
    )
    monkeypatch.setattr(sampler, "Gpus", lambda seen, _: gpus(given.setdefault("gpus", seen)))
    configure()
    start(rank=0)
    wait_until(lambda: readings_in(run))
    assert given == {"pids": [peer.pid], "gpus": ["3"]}


def test_the_next_rank_takes_over_from_one_that_was_killed(
    configure, start, run, peer, monkeypatch
):
    monkeypatch.setattr(local_ranks, "PATIENCE_S", 0)
    configure()
    ranks = LocalRanks(run, 5)
    ranks.look()
    assert (ranks.first, ranks.samples) == (4, False)
    start(rank=5)
    peer.kill()
    wait_until(lambda: readings_in(run))
    assert {reading.node_id for reading in readings_in(run)} == {"algo-6"}


@pytest.mark.parametrize(("local_rank", "samples"), [("0", True), ("1", False)])
def test_another_hosts_first_rank_samples_at_once(run, peer, monkeypatch, local_rank, samples):
    monkeypatch.setattr(local_ranks, "machine", lambda: "another host")
    monkeypatch.setattr(local_ranks, "PATIENCE_S", 1e9)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    ranks = LocalRanks(run, 8)
    ranks.look()
    assert (ranks.samples, ranks.peers) == (samples, [])
