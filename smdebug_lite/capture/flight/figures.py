"""From the sums that a framework takes of a tensor to the columns of the table of activations."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from smdebug_lite.core.vitals import ActivationVitals

# A tensor's cell: mean, std, min, max, the share of dead units, and the shares of values near
# 1 or -1 and near 0.
PARTS = 7


def activation_table(cells: Any, with_input: Iterable[bool]) -> np.ndarray:
    """A row for each layer. Where its input was taken, that cell comes before its output's."""
    figures = (_figures(*cell) for cell in np.reshape(cells, (-1, PARTS)).tolist())
    rows = []
    for has_input in with_input:
        of_input = next(figures)[3:] if has_input else ()
        rows.append(ActivationVitals(*next(figures), *of_input))
    return np.array(rows)


def _figures(
    mean: float, std: float, low: float, high: float, dead: float, near_one: float, near_zero: float
) -> tuple[float, ...]:
    saturated = math.nan
    if low >= -1 and high <= 1:
        # Exact zeros with nothing near 1 are a ReLU's, and not a sigmoid's.
        saturated = near_one + (near_zero if low > 0 or (low == 0 and near_one > 0.1) else 0)
    return mean, std, max(-low, high), dead, saturated
