"""`finder` answers as `re` does, and ends where `re` would not."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from smdebug_lite.core.patterns import finder
from smdebug_lite.core.values import split_patterns, to_patterns
from smdebug_lite.exceptions import SMDebugValueError

NAME = "model_encoder_layers_11_self_attention_output_dense_weight"

ATOMS = ["a", "B", "é", ".", r"\w", r"\d", "[^a]", "[a-c]", "^", "$", r"\b", r"\Z", "(?<=a)", ""]
WRAPPERS = "(%s) (?:%s)* (?:%s)+? (%s)? (?:%s){2} (?:%s){1,3} (?:%s){2,} (?=%s) (?!%s) (?<!%s)"
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds(str.__mod__, st.sampled_from(WRAPPERS.split()), inner)
        | st.builds("(?{}:{})".format, st.sampled_from(["i", "-i", "a", "s", "m"]), inner)
        | st.builds(str.join, st.sampled_from(["", "", "|"]), st.lists(inner, min_size=2))
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(PATTERNS, st.sampled_from([0, re.IGNORECASE]), st.lists(st.text("abBé1 \n", max_size=5)))
def test_it_agrees_with_re(pattern, flags, names):
    try:
        compiled = re.compile(pattern, flags)
    except re.error:
        assume(False)
    for name in ["", "aab", *names]:
        assert finder(compiled, at_start=True)(name) == bool(compiled.match(name))
        anywhere = any(compiled.match(name, start) for start in range(len(name) + 1))
        assert finder(compiled)(name) == anywhere


@pytest.mark.parametrize(
    "pattern",
    [
        r"(\w+)+!",
        r"(.*)*!",
        r"(\w|[a-z_]|..)*!",
        r"^(\w+_?)*!$",
        ".*" * 20 + "!",
        ".?" * 58 + ".{58}!",
        r"(?=(\w+)+!)",
        r"((.{1,9}){1,9}){1,9}!",
    ],
)
def test_a_catastrophic_pattern_gets_its_answer_or_is_refused(pattern):
    try:
        finds = finder(pattern)
    except SMDebugValueError as error:
        assert "could take hours" in str(error)
    else:
        assert (finds(NAME), finds(NAME + "!")) == (False, True)


def test_a_pattern_that_is_slow_on_one_name_only_is_warned_of_once(warned):
    finds = finder(r"^(?:9|99)+$")
    assert finds("999") and not any(finds("9" * 200 + end) for end in "ab")
    assert len(warned) == 1 and "matches nothing from now on" in warned[0]


@pytest.mark.parametrize("pattern", ["(?:){4000000000}", "((.*){200}){200}!", "(a{9999}){999}"])
def test_what_cannot_be_bounded_is_refused(pattern):
    with pytest.raises(SMDebugValueError, match=r"^include_regex .* could take hours"):
        to_patterns("include_regex", pattern)


def test_a_row_of_open_brackets_is_split_in_one_pass():
    assert split_patterns("[" * 300_000) == ["[" * 300_000]
