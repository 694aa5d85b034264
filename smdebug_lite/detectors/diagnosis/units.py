"""Units that pass no gradient, because they are always off or always at a bound."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smdebug_lite.core.vitals import ACTIVATIONS
from smdebug_lite.detectors.diagnosis.check import Check, in_words, layer_of, medians
from smdebug_lite.detectors.diagnosis.histories import History
from smdebug_lite.detectors.diagnosis.losses import is_stuck
from smdebug_lite.detectors.diagnosis.parameters import IDLE
from smdebug_lite.detectors.findings import Finding

_LEAST_SAMPLES = 4
# Layers that are activations, or may hold one. Others, such as Flatten, may show the batch itself.
_MAY_DIE = re.compile("relu|dense|conv|activation", re.IGNORECASE)
_MAY_SATURATE = re.compile("tanh|sigmoid|dense|conv|activation|rnn|gru|lstm", re.IGNORECASE)


@dataclass
class _Units:
    """What comes out of a layer, or of a function that follows it, on each sampled step."""

    place: int
    shares: np.ndarray
    late: np.ndarray  # The measured shares in the run's last quarter.
    by_function: bool


def _candidates(history: History, column: str, kinds: re.Pattern[str]) -> Iterator[_Units]:
    """In the order of the run, the units of which more than half are in this state of late."""
    table = history.activations
    if len(table) < _LEAST_SAMPLES:
        return
    late = table.latest(0.25)
    late[-_LEAST_SAMPLES:] = True
    outputs, inputs = table[column], table[f"input_{column}"]
    of_output, of_input = medians(outputs[late]) > 0.5, medians(inputs[late]) > 0.5
    for place, name in enumerate(table.layers):
        options = []
        if of_input[place] and place and table.kinds.get(table.layers[place - 1]) != "Softmax":
            options.append((place - 1, inputs[:, place], True))
        if of_output[place] and kinds.search(table.kinds.get(name, "")):
            options.append((place, outputs[:, place], False))
        for source, shares, by_function in options:
            measured = shares[late & ~np.isnan(shares)]
            if len(measured) >= max(_LEAST_SAMPLES, late.sum() / 4) and not IDLE.search(name):
                yield _Units(source, shares, measured, by_function)


def _dead_units(history: History) -> Finding | None:
    for units in _candidates(history, "dead", _MAY_DIE):
        low, share, high = np.quantile(units.late, [0.1, 0.5, 0.9])
        # A small batch leaves many units off too, but a different number each time.
        from_the_start = units.shares[:_LEAST_SAMPLES].min() >= 0.75
        lasting = low >= 0.97 or (low >= (0.75 if from_the_start else 0.85) and high - low <= 0.05)
        if lasting or (low >= 0.75 and is_stuck(history)):
            advice = (
                "Lower the learning rate, check the initial biases and the inputs' scale, "
                "or use LeakyReLU or GELU."
            )
            return _finding(
                history, "DeadUnits", units, share, "are zero for the whole batch", advice
            )
    return None


def _saturated_units(history: History) -> Finding | None:
    table = history.activations
    for units in _candidates(history, "saturated", _MAY_SATURATE):
        share, name = float(np.median(units.late)), table.layers[units.place]
        largest = medians(table["abs_max"][:, units.place])
        # Values that are merely small, as after a softmax, are not at a bound.
        if largest < (3 if units.by_function else 0.99) and table.kinds.get(name) != "Sigmoid":
            continue
        # Training makes outputs and gates confident. That is a fault only if it gets nowhere.
        from_the_start = medians(units.shares[:_LEAST_SAMPLES]) >= 0.6
        is_output = units.place == len(table.layers) - 1
        if (share >= 0.6 and from_the_start and not is_output) or (
            share >= 0.8 and is_stuck(history)
        ):
            advice = "Normalize the inputs, start from smaller weights, or add a norm before it."
            return _finding(history, "SaturatedUnits", units, share, "lie at a bound", advice)
    return None


def _finding(
    history: History, rule: str, units: _Units, share: float, state: str, advice: str
) -> Finding:
    table = history.activations
    name = table.layers[units.place]
    weighted = set(map(layer_of, history.parameters.layers))
    fed_by = next((n for n in reversed(table.layers[: units.place + 1]) if n in weighted), name)
    sound = np.flatnonzero(units.shares < 0.75 * share)
    step = table.steps[min(sound[-1] + 1, len(table) - 1) if len(sound) else 0]
    which = f"{'after' if units.by_function else 'of'} {in_words(name)}"
    message = f"{share:.0%} of the units {which} {state}."
    message += f" They are fed by {in_words(fed_by)}." * (fed_by != name)
    return history.issue(rule, step, name, message, advice, share=share, fed_by=fed_by)


DEAD_UNITS = Check(
    "DeadUnits", "Most units of a layer are always zero.", _dead_units, 20, 500, ACTIVATIONS
)
SATURATED_UNITS = Check(
    "SaturatedUnits",
    "Most values of a tanh or sigmoid lie at its bounds.",
    _saturated_units,
    20,
    500,
    ACTIVATIONS,
)
