import copy
import pickle
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import SaveConfig, SaveConfigMode, modes
from smdebug_lite.core.save_config import StepTime
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError

T0 = 1_700_000_000


def saved(config, count):
    return [step for step in range(count) if config.should_save_step(step)]


def saved_at(config, times):
    """The steps that are saved when step n begins at times[n]."""
    before = [None, *times]
    return [
        step
        for step, now in enumerate(times)
        if config.should_save_step(step, StepTime(now, before[step], times[0]))
    ]


def maybe(strategy):
    return st.none() | strategy


STEP_TIMES = st.lists(st.integers(0, 200), min_size=1, max_size=40).map(
    lambda offsets: [T0 + offset / 4 for offset in sorted(offsets)]
)
SCHEDULES = st.builds(
    SaveConfigMode,
    maybe(st.integers(1, 9)),
    maybe(st.integers(0, 9)),
    maybe(st.integers(9, 30)),
    maybe(st.lists(st.integers(0, 40))),
    start_unix_time=maybe(st.floats(0, 2e9)),
    duration=maybe(st.floats(0.1, 99)),
    save_interval_seconds=maybe(st.floats(0.1, 99)),
)


def test_defaults_are_smdebugs():
    assert saved(SaveConfigMode(), 1001) == [0, 500, 1000]
    assert saved(SaveConfigMode(save_steps=[3]), 501) == [0, 3, 500]
    assert SaveConfigMode().to_json_dict() == {
        "save_interval": 500,
        "save_steps": [],
        "start_step": 0,
        "end_step": None,
    }


@given(st.integers(1, 9), st.integers(0, 20), st.integers(0, 20), st.sets(st.integers(0, 49)))
def test_steps(interval, start, length, listed):
    config = SaveConfigMode(interval, start, start + length, listed)
    in_range = set(range(0, 50, interval)) & set(range(start, start + length))
    assert saved(config, 50) == sorted(in_range | listed)


@given(STEP_TIMES, maybe(st.integers(-5, 40)), st.integers(1, 30), maybe(st.integers(1, 4)))
def test_a_time_range_excludes_its_end(times, offset, duration, interval):
    start = None if offset is None else T0 + offset
    config = SaveConfigMode(interval, start_unix_time=start, duration=duration)
    begin = start or times[0]
    inside = [step for step, now in enumerate(times) if begin <= now < begin + duration]
    assert saved_at(config, times) == [step for step in inside if step % (interval or 1) == 0]


@given(STEP_TIMES, maybe(st.integers(-5, 40)), st.integers(1, 9))
def test_every_n_seconds_picks_the_first_step_of_each_period(times, offset, period):
    start = None if offset is None else T0 + offset
    firsts = set()
    for begin in np.arange(start or times[0], T0 + 51, period):
        firsts.update([s for s, now in enumerate(times) if begin <= now < begin + period][:1])
    config = SaveConfigMode(start_unix_time=start, save_interval_seconds=period)
    assert saved_at(config, times) == sorted(firsts)


def test_steps_and_seconds_combine():
    times = [T0 + n for n in range(12)]
    assert saved_at(SaveConfigMode(4, save_interval_seconds=5), times) == [0, 4, 5, 8, 10]
    assert saved_at(SaveConfigMode(None, 2, 9, [11], save_interval_seconds=5), times) == [2, 5, 11]


def test_without_a_time_it_is_now():
    assert SaveConfigMode(start_unix_time=time.time() - 600, duration=1200).should_save_step(7)
    assert not SaveConfigMode(start_unix_time=time.time() + 600).should_save_step(0)


EDITS = [
    "steps.append(7)",
    "steps.extend([7, 8])",
    "steps.insert(0, 7)",
    "steps.remove(1)",
    "steps.pop()",
    "steps.clear()",
    "steps[0] = 7",
    "del steps[:1]",
    "steps += [7]",
    "steps *= 0",
    "config.save_steps = [7]",
]


def test_save_steps_stay_editable():
    for edit in EDITS:
        config = SaveConfigMode(save_steps=[1, 2], start_step=99)
        before = config.to_json_dict()
        assert saved(config, 9) == [1, 2]
        exec(edit, {"config": config, "steps": config.save_steps})
        assert saved(config, 9) == sorted(config.save_steps) != [1, 2], edit
        assert config.to_json_dict() != before
        for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
            assert saved(twin, 9) == saved(config, 9)


@given(st.dictionaries(st.sampled_from(modes), maybe(SCHEDULES)), STEP_TIMES)
def test_json_round_trip(schedules, times):
    config = SaveConfig(schedules)
    again = SaveConfig.from_json(config.to_json())
    assert again == config
    for mode in modes:
        wanted = saved_at(schedules.get(mode) or SaveConfigMode(), times)
        assert saved_at(again.get_save_config(mode), times) == wanted


def test_modes():
    config = SaveConfig(save_interval="10", save_steps=iter([3]))
    assert all(config.should_save_step(mode, 3) for mode in modes)
    config.get_save_config(modes.EVAL).save_steps.append(4)
    assert [mode for mode in modes if config.should_save_step(mode, 4)] == [modes.EVAL]
    assert config != SaveConfig(save_interval=10, save_steps="3")
    assert SaveConfig.parse({modes.TRAIN: SaveConfigMode(7)}).should_save_step(modes.TRAIN, 7)
    assert SaveConfig.parse(SaveConfigMode(7)) == SaveConfig(save_interval=7)
    assert SaveConfig.parse(None) == SaveConfig()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"save_interval": 0}, "save_interval must be a whole number, 1 or more"),
        ({"save_steps": "1,x"}, "save_steps must be"),
        ({"start_step": 5, "end_step": 4}, "lies before"),
        ({"duration": 0}, "duration must be a number above 0"),
        ({"save_interval_seconds": "nan"}, "save_interval_seconds"),
        ({"start_unix_time": T0 * 1000}, "in seconds"),
    ],
)
def test_wrong_values(arguments, message):
    with pytest.raises(SMDebugValueError, match=message):
        SaveConfig(**arguments)


def test_wrong_types():
    with pytest.raises(SMDebugTypeError, match="save_interval=100"):
        SaveConfig(100)
    with pytest.raises(SMDebugTypeError, match="must be a SaveConfigMode"):
        SaveConfig({modes.TRAIN: 100})
    with pytest.raises(SMDebugTypeError, match="must be a SaveConfig"):
        SaveConfig.parse(100)


@given(
    st.integers(1, 30),
    st.lists(st.integers(0, 90), max_size=4),
    st.integers(0, 40),
    st.none() | st.integers(41, 90),
    st.integers(0, 100),
)
def test_no_saved_step_is_passed_over_as_quiet(interval, listed, start, end, step):
    config = SaveConfigMode(interval, start, end, listed or None)
    later = [each for each in saved(config, 200) if each >= step]
    assert config.first_step_from(step) == min(later, default=float("inf"))
