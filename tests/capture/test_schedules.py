import time

import pytest

from smdebug_lite import ReductionConfig, SaveConfig, SaveConfigMode, modes
from smdebug_lite.capture import plan
from smdebug_lite.core.collection import Collection
from smdebug_lite.exceptions import InvalidCollectionConfiguration, TensorUnavailableForStep
from tests.capture.toy_hook import ToyHook

EVERY_STEP = SaveConfig(save_interval=1)


def test_steps_count_per_mode_and_a_collection_falls_back_on_the_hook(tmp_path):
    schedule = {modes.TRAIN: SaveConfigMode(2), modes.EVAL: SaveConfigMode(3)}
    hook = ToyHook(tmp_path, save_config=schedule, include_collections=["weights", "gradients"])
    hook.get_collection("weights").save_config = {modes.EVAL: SaveConfigMode(1)}
    assert hook.step == -1
    for mode in (modes.TRAIN, modes.EVAL, modes.TRAIN, modes.EVAL, modes.PREDICT):
        hook.set_mode(mode)
        hook.run(3, loss=1, w=1, g=1)
    assert hook.mode_steps == {modes.TRAIN: 5, modes.EVAL: 5, modes.PREDICT: 2, modes.GLOBAL: 14}
    trial = hook.finish()
    assert trial.tensor("loss").steps() == [0, 2, 3, 7, 9, 12]
    assert trial.tensor("g").steps() == [0, 2, 7]
    assert trial.tensor("w").steps() == [0, 2, 3, 4, 5, 7, 9, 10, 11, 12]


def test_collections_stay_editable(tmp_path):
    hook = ToyHook(tmp_path, save_config=EVERY_STEP, include_collections=["weights"])
    weights = hook.get_collection("weights")
    edits = [
        lambda: weights.include_regex.append("^x"),
        lambda: weights.include_regex.remove("^w"),
        lambda: setattr(weights, "reduction_config", ReductionConfig(["max"])),
        lambda: weights.reduction_config.reductions.append("min"),
        lambda: hook.add_collection(Collection("late", tensor_names=["y"])),
        lambda: setattr(hook, "save_config", SaveConfig(save_interval=100)),
    ]
    for edit in [lambda: None, *edits]:
        edit()
        hook.run(w=[1.0], x=[1.0, 2.0], y=[3.0])
    trial = hook.finish()
    assert [trial.tensor(name).steps() for name in "wxy"] == [[0, 1], [1, 2, 3, 4, 5], [5]]
    assert trial.tensor("x").reduction_values(3) == {("max", False): 2}
    assert trial.tensor("x").reduction_values(4) == {("max", False): 2, ("min", False): 1}
    assert trial.tensor_names(collection="weights") == ["w", "x"]
    assert trial.tensor_names(collection="late") == ["y"]


def test_two_collections_that_want_one_tensor_both_get_their_way(tmp_path):
    reductions = ReductionConfig(norms=["l2"], save_shape=True)
    hook = ToyHook(tmp_path, reduction_config=reductions, include_regex="^w|loss")
    hook.add_collection(Collection("raw", "^w1", reduction_config=ReductionConfig()))
    hook.run(w1=[3.0, 4.0], w2=[6.0, 8.0], loss=0.5)
    trial = hook.finish()
    assert trial.tensor("w1").value(0).tolist() == [3, 4]
    assert trial.tensor("w1").reduction_values(0) == {("l2", False): 5}
    assert trial.tensor("w2").shape(0) == (2,)
    with pytest.raises(TensorUnavailableForStep):
        trial.tensor("w2").value(0)
    assert trial.tensor("loss").value(0) == 0.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"start_unix_time": 1009, "duration": 12}, [3, 4, 5, 6]),
        ({"start_unix_time": 1009, "duration": 12, "save_interval": 2}, [4, 6]),
        ({"duration": 7}, [0, 1, 2]),
        ({"save_interval_seconds": 10}, [0, 4, 7, 10]),
        ({"save_interval_seconds": 10, "start_unix_time": 1004}, [2, 5, 8]),
    ],
)
def test_time_ranges(tmp_path, monkeypatch, options, expected):
    hook = ToyHook(tmp_path, save_config=SaveConfig(**options))
    monkeypatch.setattr(plan, "unix_us", lambda seconds: seconds * 10**6)
    monkeypatch.setattr(plan, "perf_counter", iter(range(1000, 1033, 3)).__next__)
    hook.run(11, loss=1)
    assert hook.finish().steps() == expected


def test_a_time_range_by_the_real_clock(tmp_path):
    hook = ToyHook(tmp_path, save_config=SaveConfig(start_unix_time=time.time() + 3600))
    hook.get_collection("default").save_config = SaveConfig(
        start_unix_time=time.time() - 1, duration=3600
    )
    hook.get_collection("default").include("now")
    hook.run(2, loss=1, now=1)
    trial = hook.finish()
    assert (trial.tensor_names(), trial.steps()) == (["now"], [0, 1])


def test_should_save_tensor_or_collection(tmp_path):
    hook = ToyHook(tmp_path, save_config=SaveConfig(save_interval=2), include_collections="weights")

    def answers():
        questions = [("w", "other"), ("x", "weights"), ("g", "gradients")]
        return [hook.should_save_tensor_or_collection(*question) for question in questions]

    assert answers() == [False] * 3
    hook.run()
    assert answers() == [True, True, False]
    hook.run()
    assert answers() == [False] * 3


def test_a_collection_that_can_match_nothing_is_refused_in_strict_mode(tmp_path):
    hook = ToyHook(tmp_path, include_collections=["wieghts"], strict=True)
    with pytest.raises(InvalidCollectionConfiguration, match="Closest: 'weights'"):
        hook.run()


def test_a_collection_that_is_not_switched_on_is_pointed_out(tmp_path, warned):
    hook = ToyHook(tmp_path)
    hook.get_collection("mine").include("x")
    hook.run(2, x=1, loss=1)
    assert hook.finish().tensor_names() == ["loss"]
    assert len(warned) == 1 and "'mine'" in warned[0] and "include_collections" in warned[0]


EDITS = {
    "the hook's schedule": lambda hook: setattr(hook, "save_config", EVERY_STEP),
    "a collection's": lambda hook: setattr(
        hook.get_collection("losses"), "save_config", EVERY_STEP
    ),
    "one in place": lambda hook: setattr(
        hook.save_config.get_save_config(modes.GLOBAL), "save_interval", 1
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_among_quiet_steps_counts_from_the_next_step(tmp_path, edit):
    hook = ToyHook(tmp_path, save_config=SaveConfig(save_interval=1000))
    hook.run(20, loss=1)
    edit(hook)
    hook.run(2, loss=1)
    assert hook.finish().tensor("loss").steps() == [0, 20, 21]
