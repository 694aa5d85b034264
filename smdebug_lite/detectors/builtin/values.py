"""Rules on the numbers in one tensor at one step."""

from __future__ import annotations

import math

import numpy as np

from smdebug_lite.detectors.builtin.base import Selecting, TensorRule
from smdebug_lite.detectors.builtin.losses import LOSS_PATTERN
from smdebug_lite.detectors.detector import flag, number, percent
from smdebug_lite.detectors.source import ROUGHNESS, Saved, pieces
from smdebug_lite.exceptions import SMDebugValueError

# A step that GradScaler skipped. Its infinite gradients are part of the method.
_OVERFLOW = "gradient_overflow"

# Each is NaN only if the tensor holds a NaN. All but the first two also show any infinity.
_TELLING = (("min", False), ("max", False), ("max", True), ("mean", True), ("sum", True))
_NORMS = (("l1", False), ("l2", False))
# These are NaN for some infinities too.
_SIGNED = (("mean", False), ("sum", False), ("std", False), ("variance", False))


class VanishingGradient(TensorRule):
    """The mean absolute value of a gradient falls below `threshold`."""

    threshold: float = number(1e-7, "The mean absolute value below which a gradient has vanished.")

    subject = "gradient"
    to_save = "Record with include_collections=['gradients']."
    to_save_values = "Add abs_reductions=['mean'] to the ReductionConfig, or save raw values."
    advice = (
        "Look for saturated or dead activations between this layer and the loss. Try ReLU or GELU, "
        "normalisation layers, residual connections, or Xavier or He initialisation."
    )

    def selection(self) -> tuple[list[str], list[str]]:
        return ["gradients"], []

    def look(self, tensor: Saved) -> None:
        mean = tensor.stored("mean", True)
        if mean is None and (flat := tensor.flat) is not None:
            enough, total = self.threshold * flat.size * (1 + ROUGHNESS), 0.0
            for piece in pieces(flat.size):
                total += float(np.abs(flat[piece]).sum())
                if not total < enough:
                    return self.judged(tensor)
            mean = tensor.exact("mean", True)
        elif mean is None:
            l1, shape = tensor.stored("l1"), tensor.shape
            mean = None if l1 is None or shape is None else l1 / math.prod(shape)
        if mean is None:
            return self.without_value(tensor)
        self.judged(tensor)
        if mean < self.threshold:
            message = f"The mean absolute gradient is {mean:.3g}, below {self.threshold:g}."
            self.suspect(tensor, message, -mean, mean_abs=mean, threshold=self.threshold)


class ExplodingTensor(Selecting):
    """A tensor holds NaN or infinity.

    It names the first such tensor in the order of execution. Gradients of a step that `GradScaler`
    skipped do not count.
    """

    only_nan: bool = flag(False, "Whether to ignore infinities.")

    default_collections = ("gradients", "weights", "biases", "losses")
    default_patterns = (LOSS_PATTERN,)
    to_save_values = "Add abs_reductions=['max'] to the ReductionConfig, or save raw values."
    advice = (
        "Lower the learning rate or clip gradients, and look for log(0), a division by zero, "
        "a float16 overflow or NaN in the data."
    )

    def set_up(self) -> None:
        super().set_up()
        self._chosen = bool(self.collection_names or self.tensor_regex)
        self.to_save = "" if self._chosen else VanishingGradient.to_save

    def collections(self) -> dict[str, dict[str, str]]:
        return super().collections() if self._chosen else {"gradients": {}}

    def look(self, tensor: Saved) -> None:
        if _OVERFLOW in tensor.marks and self.source.in_collection(tensor.name, ["gradients"]):
            return
        if (flat := tensor.flat) is None:
            return self._judge_reductions(tensor)
        self.judged(tensor)
        if math.isfinite(tensor.squares()):
            return
        nans, infinities = (int(np.count_nonzero(test(flat))) for test in (np.isnan, np.isinf))
        if nans or (infinities and not self.only_nan):
            message = f"Of its {flat.size:,} values, {nans:,} are NaN and {infinities:,} infinite."
            message = f"Its value is {flat[0]}." if flat.size == 1 else message
            self.suspect(tensor, message, nan=nans, infinite=infinities, size=flat.size)

    def _judge_reductions(self, tensor: Saved) -> None:
        usable = (*_TELLING, *_NORMS, *(() if self.only_nan else _SIGNED))
        found = {r: value for r in usable if (value := tensor.stored(*r)) is not None}
        for (op, absolute), value in found.items():
            if math.isnan(value) or (math.isinf(value) and not self.only_nan):
                label = f"{'abs_' * absolute}{op}"
                self.judged(tensor)
                return self.suspect(tensor, f"Its {label} is {value}.", 0, **{label: value})
        one_sided = len(found) == 1 and found.keys() <= set(_TELLING[:2]) and not self.only_nan
        if found and not one_sided:
            self.judged(tensor)
        else:
            self.without_value(tensor)


class AllZero(Selecting):
    """At least `threshold` percent of a tensor's values are zero."""

    threshold: float = percent(100, "The share of zeros, in percent, from which it fires.")

    to_save_values = "Save raw values; at threshold=100, abs_reductions=['max'] is enough."
    advice = (
        "Check how this tensor is made: an initialisation, a mask, dead activations before it, "
        "or input that preprocessing has zeroed."
    )

    def look(self, tensor: Saved) -> None:
        if (flat := tensor.flat) is None:
            return self._judge_reductions(tensor)
        self.judged(tensor)
        if self.threshold == 100 and (flat.item(0) or flat.item(-1) or flat.item(flat.size // 2)):
            return
        size, nonzero = flat.size, 0
        for piece in pieces(size):
            nonzero += int(np.count_nonzero(flat[piece] != 0))
            if 100 * (size - nonzero) < self.threshold * size:
                return
        self._report(tensor, 100 * (size - nonzero) / size)

    def _judge_reductions(self, tensor: Saved) -> None:
        magnitudes = [tensor.stored(*reduction) for reduction in (*_TELLING[2:], *_NORMS)]
        low, high = tensor.stored("min"), tensor.stored("max")
        if low is not None and high is not None:
            magnitudes.append(abs(low) + abs(high))
        known = [value for value in magnitudes if value is not None]
        if known and not any(known):
            self.judged(tensor)
            self._report(tensor, 100.0)
        elif known and self.threshold == 100:
            self.judged(tensor)
        else:
            self.without_value(tensor)

    def _report(self, tensor: Saved, share: float) -> None:
        message = f"{share:.4g}% of its values are zero; the threshold is {self.threshold:g}%."
        self.suspect(tensor, message, share, zero_percent=share, threshold=self.threshold)


class TensorVariance(Selecting):
    """A tensor's variance rises above `max_threshold` or falls below `min_threshold`."""

    max_threshold: float | None = number(None, "The largest variance that passes.")
    min_threshold: float | None = number(None, "The smallest variance that passes.")

    to_save_values = "Add reductions=['variance'] to the ReductionConfig, or save raw values."
    advice = (
        "Check the initialisation and the scale of the inputs. A growing variance calls for a "
        "lower learning rate or weight decay; a vanishing one, for less regularisation."
    )

    def set_up(self) -> None:
        super().set_up()
        if self.max_threshold is None and self.min_threshold is None:
            raise SMDebugValueError("give max_threshold, min_threshold or both.")
        self._low = self.min_threshold or 0.0
        self._high = math.inf if self.max_threshold is None else self.max_threshold
        if self._low > self._high:
            raise SMDebugValueError("min_threshold must not be above max_threshold.")

    def look(self, tensor: Saved) -> None:
        if self._passes_clearly(tensor):
            return self.judged(tensor)
        if (variance := exact_variance(tensor)) is None:
            return self.without_value(tensor)
        self.judged(tensor)
        if not self._low <= variance <= self._high:
            side, bound = ("below", self._low) if variance < self._low else ("above", self._high)
            message = f"Its variance is {variance:.3g}, {side} {bound:g}."
            message = "Its variance is NaN." if math.isnan(variance) else message
            self.suspect(tensor, message, variance=variance, threshold=bound)

    def _passes_clearly(self, tensor: Saved) -> bool:
        if (flat := tensor.flat) is None:
            return False
        power = tensor.squares() / flat.size
        doubt = 3 * ROUGHNESS * power + 1e-36
        if not power + doubt < self._high:
            return False
        return not self._low or power - (tensor.total() / flat.size) ** 2 - doubt > self._low


def exact_variance(tensor: Saved) -> float | None:
    """From the saved variance, the saved standard deviation or the value."""
    std = tensor.stored("std") if tensor.stored("variance") is None else None
    return tensor.exact("variance") if std is None else std * std
