"""Pairing steps, workers, series and names, on runs whose every value is given."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smdebug_lite import modes
from smdebug_lite.core.vitals import PARAMETERS, Layout, ParameterVitals
from smdebug_lite.diff import NothingToCompare, diff
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial
from tests.diagnosis.runs import Run
from tests.diff.written import f32, where, write
from tests.trials.runs import Worker
from tests.trials.test_shards import shards_of
from tests.trials.test_shards import write as write_shards

IN_ORDER = [
    "Net_a.weight",
    "Net_b.weight",
    "Net_input_0",
    "a_output_0",
    "b_output_0",
    "loss",
    "gradient/Net_b.weight",
    "gradient/Net_a.weight",
]
AS_WRITTEN = [IN_ORDER[n] for n in (1, 0, 2, 3, 4, 7, 6, 5)]
STEPS = st.sets(st.integers(0, 5), min_size=1).map(sorted)


@settings(max_examples=40)
@given(STEPS, STEPS, st.sets(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=5))
def test_the_earliest_planted_difference_is_the_first(steps_a, steps_b, planted):
    def tensors(step, spoiled):
        return {name: f32(step, (step, IN_ORDER.index(name)) in spoiled) for name in AS_WRITTEN}

    shared = [(step, n) for step in steps_a if step in steps_b for n in range(8)]
    visible = [place for place in shared if place in planted]
    with tempfile.TemporaryDirectory() as folder:
        a = write(Path(folder, "a"), {step: tensors(step, ()) for step in steps_a})
        b = write(Path(folder, "b"), {step: tensors(step, planted) for step in steps_b})
        if not shared:
            with pytest.raises(NothingToCompare, match=r"share no saved step.*save_interval"):
                diff(a, b)
            return
        found, everything = diff(a, b), diff(a, b, all=True)
    assert found.alike == (not visible)
    before = shared[: shared.index(visible[0])] if visible else shared
    agreed = found.last_agreed and (found.last_agreed.step, IN_ORDER.index(found.last_agreed.name))
    assert agreed == (before[-1] if before else None)
    assert sum(found.values_compared.values()) == len(before) + bool(visible)
    firsts = {}
    for step, n in visible:
        firsts.setdefault(IN_ORDER[n], step)
    assert [(d.place.name, d.place.step) for d in everything.differences] == list(firsts.items())
    assert [d.place for d in found.differences] == [d.place for d in everything.differences[:1]]


@pytest.fixture
def bytes_read(monkeypatch):
    """A list that gets the size of each read of an event file."""
    sizes = []

    def counting(read):
        def method(store, key, *arguments):
            result = read(store, key, *arguments)
            if key.startswith("events/"):
                sizes.append(result if isinstance(result, int) else len(result))
            return result

        return method

    for name in ("read", "read_range", "read_into"):
        monkeypatch.setattr(LocalStore, name, counting(getattr(LocalStore, name)))
    return sizes


def test_reading_stops_at_the_first_difference_and_memory_stays_small(tmp_path, bytes_read):
    value, size = np.ones(1 << 17, np.float32), 1 << 19
    steps = [{f"Net_{n}.weight": value for n in "abcd"} for _ in range(10)]
    a = write(tmp_path / "a", steps)
    steps[1]["Net_b.weight"] = value + 1
    b = write(tmp_path / "b", steps)
    assert where(diff(a, b)) == (1, "Net_b.weight")
    assert sum(bytes_read) // size == 2 * 6
    bytes_read.clear()
    tracemalloc.start()
    try:
        assert diff(a, b, all=True).steps_compared == 10
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(bytes_read) // size == 2 * 40
    assert peak < 16 * size


def with_scalars(folder, losses, weights=(), close=True):
    worker = Worker(folder)
    for step, loss in enumerate(losses):
        worker.scalar("scalar/loss", loss, step)
    for step, weight in enumerate(weights):
        worker.step(step, {"weight": f32(weight)})
    if close:
        worker.close()
    return folder


def test_a_scalar_that_differs_first_stops_the_reading(tmp_path, bytes_read):
    a = with_scalars(tmp_path / "a", [3.0, np.nan, 1.0, 0.5], [0, 1, 2, 3])
    b = with_scalars(tmp_path / "b", [3.0, np.nan, np.nan, 0.4], [0, 1, 2, 9])
    found = diff(a, b)
    assert where(found) == (2, "scalar/loss")
    assert (found.last_agreed.step, found.last_agreed.name) == (2, "weight")
    assert len(bytes_read) == 2 * 3
    assert where(diff(a, b, ignore="^scalar/")) == (3, "weight")


def test_a_series_against_scalars_that_lie_in_steps(tmp_path):
    a = with_scalars(tmp_path / "a", [3.0, 2.0, 1.0])
    b = write(tmp_path / "b", {0: {"scalar/loss": [3.0]}, 2: {"scalar/loss": [1.5]}})
    assert where(diff(a, b)) == where(diff(b, a)) == (2, "scalar/loss")


def test_a_running_job_is_compared_as_far_as_it_has_come(tmp_path):
    a = with_scalars(tmp_path / "a", [3.0, 2.0, 1.0, 0.5], [0, 1, 2, 3])
    b = with_scalars(tmp_path / "b", [3.0, 2.0, 7.0], [0, 1], close=False)
    found = diff(create_trial(a), create_trial(b))
    assert found.alike and found.steps_compared == 2
    assert "B is still running" in found.notes[0]
    with pytest.raises(NothingToCompare, match="B has saved nothing yet"):
        diff(a, with_scalars(tmp_path / "c", [], close=False))


def with_modes(folder, schedule, spoiled=None):
    """Steps that train (T) and evaluate (E). Each saves how many steps have trained before it."""
    worker = Worker(folder)
    for step, letter in enumerate(schedule):
        mode, own = modes.TRAIN if letter == "T" else modes.EVAL, schedule[:step].count(letter)
        value = schedule[:step].count("T") + (step == spoiled)
        worker.step(step, {"x": f32(value)}, mode, own)
        worker.scalar("scalar/x", value, step, mode, own)
    worker.close()
    return folder


def test_steps_are_paired_within_their_mode(tmp_path):
    a = with_modes(tmp_path / "a", "TTETTET")
    found = diff(a, with_modes(tmp_path / "b", "TTETETT"))
    assert found.alike and found.steps_compared == 6
    assert "different amounts of training" in found.notes[0]
    assert diff(a, with_modes(tmp_path / "c", "TTE", spoiled=2)).first.place.when == "EVAL step 0"
    assert diff(a, with_modes(tmp_path / "d", "TTTT", spoiled=2)).first.place.when == "TRAIN step 2"


def test_of_a_resumed_job_the_repeated_steps_count(tmp_path):
    a = write(tmp_path / "a", [{"x": f32(step)} for step in range(5)], modes.TRAIN)
    step = 0
    for resume, values in ((False, {0: 0, 1: 1, 2: -1}), (True, {2: 2, 3: 3, 4: -1})):
        worker = Worker(tmp_path / "b", resume=resume)
        for own, value in values.items():
            worker.step(step, {"x": f32(value)}, modes.TRAIN, own)
            step += 1
        worker.close()
    found = diff(a, tmp_path / "b")
    assert where(found) == where(diff(tmp_path / "b", a)) == (4, "x")
    assert ("resumed", 0, 1) in found.settings


def job(folder, tensors):
    """One step. `tensors` has each worker's."""
    workers = [Worker(folder, rank, len(tensors)) for rank in range(len(tensors))]
    for worker, own in zip(workers, tensors, strict=True):
        worker.step(0, own)
    for worker in workers:
        worker.close()
    return folder


def test_the_same_workers_are_compared_one_by_one(tmp_path):
    a = job(tmp_path / "a", [{"x": f32(0), "y": f32(0)}, {"x": f32(1), "y": f32(1)}])
    b = job(tmp_path / "b", [{"x": f32(0), "y": f32(5)}, {"x": f32(5), "y": f32(1)}])
    place = diff(a, b).first.place
    assert (place.name, place.worker) == ("x", "worker_1")


def test_with_other_workers_their_shares_of_the_batch_are_left_out(tmp_path):
    a = job(tmp_path / "a", [{"Net_a.weight": f32(1), "Net_input_0": f32(1, 2)}])
    b = job(tmp_path / "b", [{"Net_a.weight": f32(1), "Net_input_0": f32(n)} for n in (1, 2)])
    found = diff(a, b)
    assert found.alike and found.values_compared == {"weights": 1}
    assert ("workers", 1, 2) in found.settings and "left out" in found.notes[0]
    with pytest.raises(NothingToCompare, match="only weights and gradients compare"):
        diff(a, b, ignore="weight")


@pytest.mark.parametrize("cuts", [[2], [0, 3], [5]])
@pytest.mark.parametrize("reductions", [(), (("l2", False), ("max", False))])
def test_a_sharded_run_compares_as_a_whole(tmp_path, cuts, reductions):
    whole = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    changed = whole.copy()
    changed[4, 1] = 9
    for name, value, own in (
        ("same", whole, cuts),
        ("cut", whole, [1] * len(cuts)),
        ("changed", changed, cuts),
    ):
        for worker in write_shards(tmp_path / name, value, shards_of((5, 3), own, []), reductions):
            worker.close()
    alone = write(tmp_path / "alone", [{"weight": whole}])
    assert diff(alone, tmp_path / "same").alike and diff(tmp_path / "same", tmp_path / "cut").alike
    for run in (alone, tmp_path / "cut"):
        gap = diff(tmp_path / "changed", run).first.gap
        assert reductions or (gap.index, gap.size) == ((4, 1), 15)


def watched(folder, rows, norms=np.nan, seconds=1e-3):
    """Ten steps. `rows` has the gradient norms of two parameters, by sampled step."""
    run = Run(folder)
    run.worker.attempt.versions = {"torch": folder.name}
    run.train(np.ones(10), gradient_norm=norms, forward_seconds=seconds)
    layout = Layout(PARAMETERS, ParameterVitals._fields, ("a.w", "b.w"), ("L", "L"), (4, 4))
    values = [[ParameterVitals(norm, 1, 0.1, 1, 1) for norm in row] for row in rows.values()]
    run.table(layout, list(rows), values).worker.close()
    return folder


def test_layers_are_compared_on_the_steps_that_both_sampled(tmp_path):
    a = watched(tmp_path / "a", {0: (3, 4), 2: (9, 9), 4: (3, 4), 8: (3, 4)})
    b = watched(tmp_path / "b", {0: (3, 4), 3: (7, 7), 4: (3, 4), 8: (4, 3)})
    found = diff(a, b)
    assert (*where(found), found.first.place.figure) == (8, "b.w", "gradient_norm")


def test_norms_taken_after_clipping_are_no_difference(tmp_path):
    a = watched(tmp_path / "a", {0: (3, 4), 4: (3, 4)}, 5)
    clipped = np.where(np.isin(np.arange(10), (4, 6)), 1, 5)
    assert diff(
        a, watched(tmp_path / "b", {0: (3, 4), 4: (0.6, 0.8), 6: (0.6, 0.8)}, clipped)
    ).alike
    uneven = watched(tmp_path / "c", {0: (3, 4), 4: (0.8, 0.6), 6: (0.6, 0.8)}, clipped)
    assert where(diff(a, uneven)) == (4, "b.w")
    assert where(diff(a, watched(tmp_path / "d", {0: (0.6, 0.8)}, 1))) == (0, "b.w")


def test_time_and_versions_never_make_runs_unalike(tmp_path):
    rows = {0: (3, 4)}
    found = diff(watched(tmp_path / "1", rows), watched(tmp_path / "2", rows, seconds=0.5))
    assert found.alike and found.versions == [("torch", "1", "2")]
    assert {name: (a, b) for name, a, b in found.seconds}["forward"] == pytest.approx((1e-3, 0.5))


@pytest.mark.parametrize(
    ("old", "new", "rename"),
    [
        (["0_output_0", "b.0_output_0"], ["fc_output_0", "b.0_output_0"], {"0": "fc"}),
        (["a_output_0", "b_output_0"], ["b_output_0", "a_output_0"], {"a": "b", "b": "a"}),
        (["fc_output_0", "fc_1_output_0"], ["x_output_0", "fc_1_output_0"], {"fc": "x"}),
        (
            ["Net_fc.weight", "gradient/Net_fc.weight"],
            ["M_e.0.weight", "gradient/M_e.0.weight"],
            {"fc": "e.0"},
        ),
        (
            ["d/weights/d/kernel:0", "gradients/d/kernelGrad"],
            ["e/weights/e/kernel:0", "gradients/e/kernelGrad"],
            {"d": "e"},
        ),
        (["dense/outputs", "dense_1/outputs"], ["dense_1/outputs", "dense_2/outputs"], {}),
        (["G_g.weight", "D_d.weight"], ["Maker_g.weight", "Critic_d.weight"], {}),
        (["scalar/a", "x"], ["scalar/b", "x"], {"scalar/a": "scalar/b"}),
        (["a(+_output_0"], ["\\1_output_0"], {"a(+": "\\1"}),
    ],
)
def test_names_are_paired(tmp_path, old, new, rename):
    a, b = (
        write(tmp_path / folder, [{name: f32(n) for n, name in enumerate(names)}])
        for folder, names in (("a", old), ("b", new))
    )
    found = diff(a, b, rename=rename)
    assert found.alike and sum(found.values_compared.values()) == len(old)


def test_an_argument_more_does_not_shift_the_others_into_a_difference(tmp_path):
    x, mask, positions = f32(1), f32(0, 1), f32(5, 6, 7)
    a = write(tmp_path / "a", [{"h_input_0": x, "h_input_1": mask, "h_input_2": positions}])
    b = write(tmp_path / "b", [{"h_input_0": x, "h_input_1": positions}])
    found = diff(a, b)
    assert found.alike
    assert (found.only_in_a, found.only_in_b) == (["h_input_1", "h_input_2"], ["h_input_1"])
    assert diff(a, b, rename={"h_input_2": "h_input_1"}).values_compared == {"forward": 2}


def test_keras_weights_are_blamed_only_on_evidence(tmp_path):
    def step(output=1, loss=1, kernel=(1, 2)):
        tensors = {"d/inputs": f32(0), "d/outputs": f32(output), "loss": f32(loss)}
        return tensors | {"d/weights/d/kernel:0": f32(*kernel)}

    a = write(tmp_path / "a", {0: step(), 9: step()})
    for name, steps, meaning in (
        ("seed", {0: step(2, 2, (-2, 1))}, "initial weights"),
        ("nan", {0: step(np.nan, np.nan, (np.nan, np.nan))}, "makes another output"),
        ("large step", {0: step(1, 50, (-2, 1))}, "loss function differs"),
        ("later", {0: step(), 9: step(2)}, "steps 0 to 9"),
    ):
        assert meaning in diff(a, write(tmp_path / name, steps)).meaning


def test_bad_arguments_name_the_fix(tmp_path):
    a = write(tmp_path / "a", [{"encoder_output_0": f32(1)}])
    with pytest.raises(SMDebugValueError, match=r"Cannot rename 'encodr'.*'encoder'"):
        diff(a, a, rename={"encodr": "x"})
    with pytest.raises(SMDebugTypeError, match="rename must map names"):
        diff(a, a, rename="a=b")
    with pytest.raises(SMDebugValueError, match="ignore"):
        diff(a, a, ignore="(")


@pytest.mark.parametrize(
    ("of_b", "advice"),
    [
        ([], "B saved no values. Record it with include_collections"),
        ([{"other_output_0": f32(1)}], "Try --rename fc=other"),
        ([{"loss": f32(1)}], "A has fc_output_0; B has loss"),
        ([{"smdebug/reductions/l2/fc_output_0": f32(1)}], "same SaveConfig and ReductionConfig"),
    ],
)
def test_nothing_to_compare_is_not_alike(tmp_path, of_b, advice):
    a = write(tmp_path / "a", [{"smdebug/reductions/max/fc_output_0": f32(1)}])
    with pytest.raises(NothingToCompare, match=advice):
        diff(a, write(tmp_path / "b", of_b))
