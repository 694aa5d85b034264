"""What is known of a step once it has run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_lite.tensorflow import values


@dataclass(slots=True)
class Kept:
    """Variables with the values that the step saw, and with their unscaled gradients."""

    state: list[tuple[Any, Any]]
    gradients: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(slots=True)
class Reading:
    """One step. `norms` are those of the gradients of `variables`; not finite is infinite."""

    loss: float | None = None
    learning_rate: float = math.nan
    skipped: bool = False
    scaled: bool = False
    variables: Sequence[Any] = ()
    norms: list[float] | None = None
    norm_seconds: float = 0.0
    looked_finite: bool = False  # A gradient was checked, if not measured, and was finite.
    wait_seconds: float = math.nan  # For the batch, where it is fetched inside the graph.
    step: int = 0
    batch: Any = None
    kept: Kept | None = None

    def gradient_norm(self) -> float:
        """The global norm; NaN if it was not measured."""
        return math.hypot(*self.norms) if self.norms else math.nan

    def norms_by_variable(self) -> dict[int, float]:
        """By each variable's identity."""
        return dict(zip(map(id, self.variables), self.norms or (), strict=False))

    def batch_tensors(self) -> dict[str, np.ndarray]:
        """The dense tensors of the batch, by the names under which they are captured."""
        is_split = isinstance(self.batch, tuple | list) and len(self.batch) <= 3
        parts = self.batch if is_split else (self.batch,)
        named = {}
        for stem, part in zip(("input", "labels", "sample_weight"), parts, strict=False):
            leaves = values.leaves(part)
            for number, leaf in enumerate(leaves):
                name = f"{stem}_{number}" if stem == "input" or leaves[1:] else stem
                if values.is_torch(leaf) or isinstance(leaf, np.ndarray) or is_dense(leaf):
                    named[f"batch/{name}"] = values.as_numpy(leaf)
        return named


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary tensor of TensorFlow."""
    return values.is_tensor(value) and not values.is_torch(value) and values.plain(value) is value


def kind_of(array: Any) -> str | None:
    """The worst that an array holds: "NaN", "inf" or nothing."""
    array = values.as_numpy(array)
    if "float" not in array.dtype.name or np.isfinite(array).all():
        return None
    return "NaN" if np.isnan(array).any() else "inf"
