"""Following a run while one or several workers write it, are killed, or resume."""

import gc
import os
import threading
import time
import tracemalloc

import pytest

from smdebug_lite import exceptions as errors
from smdebug_lite import modes
from smdebug_lite.storage import layout
from smdebug_lite.storage.file_io import FileWriter
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import StepState, Trial, create_trial, no_refresh, refresh
from tests.scripts import start_script
from tests.trials.runs import Worker

TRAIN, EVAL = modes.TRAIN, modes.EVAL
UNAVAILABLE, AVAILABLE, NOT_YET = StepState


def test_queries_see_new_files(tmp_path):
    worker = Worker(tmp_path)
    worker.step(0, mode=TRAIN)
    trial = create_trial(tmp_path)
    weight = trial.tensor("weight")
    with pytest.raises(errors.StepNotYetAvailable):
        weight.value(2)
    worker.step(2, mode=TRAIN)
    assert weight.value(2).tolist() == [2, 2, 2]
    assert [trial.has_passed_step(s) for s in (1, 2, 3)] == [UNAVAILABLE, AVAILABLE, NOT_YET]
    assert [trial.has_passed_step(1, mode) for mode in (TRAIN, EVAL)] == [UNAVAILABLE, NOT_YET]
    worker.step(1000, {"late": 1}, EVAL, 0)
    assert trial.mode(1000) is EVAL and trial.has_tensor("late")
    worker.collect("extra", names=["late"])
    assert trial.tensor_names(collection="extra") == ["late"]
    assert not trial.loaded_all_steps
    worker.step(1001)
    worker.close()
    assert trial.loaded_all_steps and weight.steps() == [0, 2, 1001]
    assert trial.has_passed_step(1, EVAL) is UNAVAILABLE


def test_refreshing_is_held_only_within_the_block(tmp_path):
    worker = Worker(tmp_path)
    trial = create_trial(tmp_path)
    with no_refresh([trial, trial]) as held:
        assert held == [trial, trial]
        worker.step(0)
        assert trial.steps() == []
        with refresh(trial) as following:
            assert following.steps() == [0]
        worker.step(1)
        assert trial.steps() == [0]
        trial.wait_for_steps([1])
        worker.step(2)
        assert trial.steps() == [0, 1]
        trial.refresh_data()
        assert trial.steps() == [0, 1, 2]
    with pytest.raises(KeyError), no_refresh(trial):
        raise KeyError
    with refresh(trial):
        trial.wait_for_steps([2])
    worker.step(3)
    assert trial.dynamic_refresh and trial.steps() == [0, 1, 2, 3]


def test_waiting(tmp_path):
    worker = Worker(tmp_path)
    trial = create_trial(tmp_path)
    with pytest.raises(errors.StepNotYetAvailable, match=r"step 4 within 0\.05 s"):
        trial.wait_for_steps([4], timeout=0.05)

    def write():
        worker.step(4)
        time.sleep(0.1)
        worker.step(6)
        time.sleep(0.1)
        worker.close()

    writer = threading.Timer(0.1, write)
    writer.start()
    trial.wait_for_steps([4], timeout=60)
    assert 4 in trial.steps()
    with pytest.raises(errors.StepUnavailable):
        trial.wait_for_steps([5], timeout=60)
    with pytest.raises(errors.NoMoreData) as caught:
        trial.wait_for_steps([7], timeout=60)
    assert caught.value.last_step == 6
    writer.join()


def test_a_step_is_complete_once_every_worker_has_passed_it(tmp_path):
    first = Worker(tmp_path, 0, of=2)
    first.step(0, {"weight": 10})
    first.step(2, {"weight": 12})
    trial = create_trial(tmp_path)
    weight = trial.tensor("weight")
    assert (trial.num_workers, trial.steps(), weight.steps()) == (2, [], [])
    assert trial.steps(show_incomplete_steps=True) == weight.steps(modes.GLOBAL, True) == [0, 2]
    assert trial.has_passed_step(0) is trial.has_passed_step(1) is NOT_YET
    second = Worker(tmp_path, 1, of=2)
    second.collect("weights", names=["own"])
    second.step(0, {"weight": 20, "own": 1}, marks=["gradient_overflow"])
    assert (trial.steps(), trial.workers()) == ([0], ["worker_0", "worker_1"])
    assert (weight.value(0), weight.value(0, worker="worker_1")) == (10, 20)
    assert (trial.tensor("own").value(0), trial.tensor("own").workers(0)) == (1, ["worker_1"])
    assert trial.tensor_names(collection="weights") == ["own", "weight"]
    assert trial.marks(0) == ["gradient_overflow"]
    with pytest.raises(errors.StepNotYetAvailable):
        weight.value(2, worker="worker_1")
    second.step(3, {"weight": 23})  # Workers on a time schedule save different steps.
    assert (trial.steps(), trial.last_complete_step) == ([0, 2], 2)
    with pytest.raises(errors.TensorUnavailableForStep, match="worker_0 has it"):
        weight.value(2, worker="worker_1")
    first.close()
    trial.refresh_data()
    assert not trial.loaded_all_steps
    second.close()
    assert weight.values() == {0: 10, 2: 12, 3: 23}
    assert weight.values(worker="worker_1") == {0: 20, 3: 23}


def test_a_worker_that_never_starts_is_not_awaited_for_ever(tmp_path):
    first = Worker(tmp_path, 0, of=2)
    first.step(0)
    first.close()
    assert not create_trial(tmp_path).loaded_all_steps
    first.attempt.end_us -= 60 * 10**6
    first.store.put(layout.attempt_file(0, "worker_0"), first.attempt.encode())
    assert create_trial(tmp_path).steps() == [0]


def test_a_job_on_another_machine_counts_as_running(tmp_path):
    worker = Worker(tmp_path)
    worker.attempt.machine, worker.attempt.pid = "elsewhere", 2**22 + 1
    worker.store.put(layout.attempt_file(0, "worker_0"), worker.attempt.encode())
    assert not create_trial(tmp_path).loaded_all_steps


def test_a_resumed_run_prefers_the_latest_of_a_repeated_mode_step(tmp_path):
    worker = Worker(tmp_path)
    for step in (0, 1, 2):
        worker.step(step, mode=TRAIN)
        worker.scalar("scalar/x", step, step, TRAIN)
    worker.attempt.faults = {"steps not written": 1}
    worker.close()
    trial = create_trial(tmp_path)
    worker = Worker(tmp_path, resume=True)
    worker.step(3, None, TRAIN, 1)
    worker.scalar("scalar/x", 3, 3, TRAIN, 1)
    assert trial.steps() == [0, 1, 2]
    trial.wait_for_steps([3], timeout=0)
    worker.step(4, None, TRAIN, 3)
    worker.attempt.faults = {"steps not written": 2, "scalars not written": 5}
    worker.close()
    weight = trial.tensor("weight")
    assert (trial.steps(), trial.steps(TRAIN)) == ([0, 1, 2, 3, 4], [0, 1, 2, 3])
    assert {s: v[0] for s, v in weight.values(TRAIN).items()} == {0: 0, 1: 3, 2: 2, 3: 4}
    assert trial.tensor("scalar/x").values(TRAIN) == {0: 0, 1: 3, 2: 2}
    assert [point.mode_step for point in weight.history(TRAIN)] == [0, 1, 2, 1, 3]
    assert (trial.global_step(TRAIN, 1), trial.mode_step(1)) == (3, 1)
    assert trial.faults() == {"steps not written": 3, "scalars not written": 5}


def test_a_live_writer_shows_whole_steps_and_its_kill_ends_a_wait(tmp_path, warned):
    source = """
        import itertools, numpy as np
        from tests.trials.runs import Worker
        worker = Worker("run")
        for step in itertools.count():
            worker.scalar("scalar/x", step, step)
            worker.step(step, {"a": np.full(20_000, step, np.float32), "b": [step]})
    """
    with start_script(tmp_path, source) as process:
        try:
            trial = create_trial(tmp_path / "run", wait=60)
            trial.wait_for_steps([0], timeout=60)
            while len(steps := trial.steps()) < 200:
                assert steps == list(range(len(steps)))
                assert (trial.tensor("a").value(steps[-1]) == steps[-1]).all()
                assert not trial.loaded_all_steps
        finally:
            process.kill()
        with pytest.raises(errors.NoMoreData):
            trial.wait_for_steps([10**9], timeout=60)
    for reader in (trial, create_trial(tmp_path / "run")):
        assert reader.loaded_all_steps and not (tmp_path / "run" / layout.END_MARKER).exists()
        for name in ("a", "b", "scalar/x"):
            assert all((reader.tensor(name).value(s) == s).all() for s in reader.steps())
    assert warned == []


class WatchedStore(LocalStore):
    """Notes what is listed and read, and lets a listing miss files as a real one may."""

    def __init__(self, root):
        super().__init__(str(root))
        self.touched, self.missed_once = [], set()

    def names(self, folder):
        self.touched.append(folder)
        names = super().names(folder)
        missed, self.missed_once = self.missed_once & names, self.missed_once - names
        return names - missed

    def read(self, key, start=0):
        self.touched.append(key)
        return super().read(key, start)

    def read_range(self, key, start, length):
        self.touched.append(length)
        return super().read_range(key, start, length)


def test_a_file_that_a_listing_misses_is_not_taken_for_a_skipped_step(tmp_path):
    worker, store = Worker(tmp_path), WatchedStore(tmp_path)
    trial = Trial("a", store)
    worker.step(0)
    worker.step(1)
    store.missed_once = {"000000000000_worker_0.json"}
    assert trial.has_passed_step(0) is AVAILABLE


def test_a_refresh_leaves_alone_what_it_knows(tmp_path):
    worker, store = Worker(tmp_path), WatchedStore(tmp_path)
    for step in range(0, 5000, 500):
        worker.step(step)
    trial = Trial("a", store)
    worker.step(4700)
    store.touched.clear()
    assert trial.last_complete_step == 4700
    touched = {key for key in store.touched if key.startswith(("index/", "collections/0"))}
    assert touched == {"index/000000004", layout.index_file(4700, "worker_0"), layout.COLLECTIONS}
    store.touched.clear()
    trial.tensor("weight").value(500)
    assert [type(touch) for touch in store.touched] == [int]


def test_one_tensors_history_reads_no_other_tensor(tmp_path):
    worker, store = Worker(tmp_path), WatchedStore(tmp_path)
    for step in range(10):
        worker.step(step, {"loss": 1.0, "other": [0.0] * 1000})
    assert len(Trial("a", store).tensor("loss").values()) == 10
    assert sum(touch for touch in store.touched if isinstance(touch, int)) < 10 * 200


def test_steps_written_out_of_order_are_found(tmp_path):
    trial = None
    for count, step in enumerate([3000, 5, 1500, 2], start=1):
        with FileWriter(tmp_path, step=step) as writer:
            writer.write_tensor(step, "x")
        os.utime(tmp_path / "index" / f"{step // 1000:09}", ns=(count, count))  # Another tick.
        trial = trial or create_trial(tmp_path)
        assert len(trial.steps()) == count
    assert trial.tensor("x").values() == {2: 2, 5: 5, 1500: 1500, 3000: 3000}


def test_steps_that_list_the_same_tensors_share_the_memory(tmp_path):
    def held(steps):
        worker = Worker(tmp_path / str(steps))
        for step in range(steps):
            worker.step(step, shapes={f"block.{n}.weight": (3, 3) for n in range(300)})
        worker.close()
        tracemalloc.start()
        trial = create_trial(tmp_path / str(steps))
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(trial.tensor_names(step=steps - 1)) == 301
        return size

    assert (held(320) - held(20)) / 300 < 2000  # Bytes a step; its names alone take 20,000.
