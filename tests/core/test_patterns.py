"""`finder` answers as `re` does, also where `re` would never finish."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from smdebug_lite.core import patterns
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
def test_the_graph_agrees_with_re(pattern, flags, names):
    try:
        compiled = re.compile(pattern, flags)
    except re.error:
        assume(False)
    graph = patterns._Graph(pattern, patterns._parser.parse(pattern, flags))
    for name in ["", "aab", *names]:
        assert graph.finds(name, at_start=True) == bool(compiled.match(name))
        anywhere = any(compiled.match(name, start) for start in range(len(name) + 1))
        assert graph.finds(name, at_start=False) == anywhere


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
def test_a_catastrophic_pattern_gets_its_answer(pattern):
    finds = finder(pattern)
    assert (finds(NAME), finds(NAME + "!")) == (False, True)


def test_a_long_name_costs_no_more_than_its_length():
    assert not finder(".*a.*a.*b")("a" * 10_000)
    with pytest.raises(SMDebugValueError, match="too long on a name of 10,000 characters"):
        finder("(?=.*a.*a.*b)")("a" * 10_000)


@pytest.mark.parametrize("pattern", [r"(\w+)+\1!", "(?:){4000000000}", "((.*){200}){200}!"])
def test_what_cannot_be_bounded_is_refused(pattern):
    with pytest.raises(SMDebugValueError, match=r"^include_regex .* could take hours.*without its"):
        to_patterns("include_regex", pattern)


def test_ordinary_patterns_never_need_the_graph(monkeypatch):
    monkeypatch.delattr(patterns, "_Graph")
    many = "|".join(f"layer{number}x" for number in range(3000))
    for pattern in (".*tanh_input|.*sigmoid_input", r"(\d)\1.*weight$", r".*l.*\d{1,2}", many):
        assert finder.__wrapped__(pattern)(NAME) == bool(re.search(pattern, NAME))


def test_a_row_of_open_brackets_is_split_in_one_pass():
    assert split_patterns("[" * 300_000) == ["[" * 300_000]
