import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.core import values
from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.exceptions import SMDebugValueError

ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(st.integers(0, 10**30))
def test_whole_numbers_stay_exact(number):
    for written in (number, str(number), f" {number}\n", f"+{number}"):
        assert values.to_int("n", written) == number


@given(st.floats(0, allow_infinity=False))
def test_numbers_stay_exact(number):
    assert values.to_float("x", number) == values.to_float("x", repr(number)) == number


def test_other_spellings():
    assert [values.to_int("n", v) for v in (100.0, "1e2", np.int8(100), "100.0")] == [100] * 4
    assert all(values.to_bool("b", v) for v in (True, "True", " TRUE ", 1, "yes", np.True_))
    assert not any(values.to_bool("b", v) for v in (False, "false", 0, "No"))
    lists = [values.to_list("l", v) for v in (None, "", " a, b,", 3, (1, 2), np.array(4))]
    assert lists == [[], [], ["a", "b"], [3], [1, 2], [4]]
    assert values.to_patterns("p", [re.compile("a+"), "b,c"]) == ["a+", "b,c"]
    assert [as_mode("eval"), as_mode(ModeKeys.TRAIN)] == [ModeKeys.EVAL, ModeKeys.TRAIN]


@pytest.mark.parametrize(
    ("convert", "wrong"),
    [
        (values.to_int, [-1, 1.5, "1.5", True, np.True_, None, "", "ten", "inf", "nan", [1]]),
        (values.to_float, [-0.1, True, np.True_, None, "soon", "inf", float("nan"), 10**400]),
        (values.to_bool, [None, "", 2, "maybe"]),
        (values.to_list, [{"a": 1}, b"ab", object()]),
        (values.to_patterns, ["*weight", ["ok", "("], [3], re.compile(b"a"), "(" * 5000]),
    ],
)
def test_wrong_values_name_the_setting(convert, wrong):
    for value in wrong:
        with pytest.raises(SMDebugValueError, match=r"^my_key "):
            convert("my_key", value)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(ANYTHING)
def test_converters_raise_only_our_error(value):
    kinds = {
        values.to_int: int,
        values.to_float: float,
        values.to_bool: bool,
        values.to_list: list,
        values.to_patterns: list,
    }
    for convert, kind in kinds.items():
        with contextlib.suppress(SMDebugValueError):
            assert type(convert("key", value)) is kind


PATTERN_PARTS = ["fc", ".*", r"\d{1,3}", "(a,b|c)", "[,(]", "[],]", "[^],]", r"\,", r"\(", r"\\"]


@given(st.lists(st.lists(st.sampled_from(PATTERN_PARTS), min_size=1).map("".join)))
def test_patterns_are_split_only_between_them(patterns):
    assert values.split_patterns(", ".join(patterns)) == patterns


def test_closest():
    names = ["fc1.weight", "fc1.bias", "encoder.layers.11.attention.Query.weight"]
    assert values.closest("FC1.wieght", names, limit=1) == " Closest: 'fc1.weight'."
    assert values.closest("query", names) == f" Closest: {names[2]!r}."
    assert values.closest("zzz", names) == values.closest("a", []) == ""


def test_known_keys():
    section = {"LOCALPATH ": "a", "save_interval": None, "save_intervall": 3}
    entries, warnings = values.known_keys("the config", section, ["LocalPath", "save_interval"])
    assert entries == {"LocalPath": "a"}
    assert warnings == [
        "Unknown key 'save_intervall' in the config is ignored. Closest: 'save_interval'."
    ]
    assert values.known_keys("x", None, []) == ({}, [])
    with pytest.raises(SMDebugValueError, match="the config must be a JSON object"):
        values.known_keys("the config", [], [])
