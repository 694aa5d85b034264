"""The rule on a model's first steps."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from smdebug_lite.detectors.builtin.base import TensorRule
from smdebug_lite.detectors.builtin.losses import LOSS_PATTERN, is_validation
from smdebug_lite.detectors.builtin.values import exact_variance
from smdebug_lite.detectors.detector import matches
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.detectors.parameters import count, number, patterns
from smdebug_lite.detectors.saved import Saved, pieces

# Percentiles of fewer values than this say nothing.
_PERCENTILE_VALUES = 20


class PoorWeightInitialization(TensorRule):
    """In the first `steps` steps, layers differ in scale, gradients are flat or the loss sticks."""

    activation_inputs_regex: list[str] = patterns(".*relu_input", "Patterns of activation inputs.")
    threshold: float = number(10.0, "The largest ratio of two layers' variances that passes.")
    distribution_range: float = number(0.001, "The smallest p95 - p5 of a gradient that passes.")
    patience: int = count(5, "Saved steps for which the loss may fail to fall.")
    steps: int = count(10, "How many of the first training steps to inspect.")

    lookalikes = r"(?i)re_?lu.*input"
    too_few = "The first steps hold neither two activation inputs, a gradient nor enough losses."
    to_save = to_save_more = (
        "Record with include_regex='.*relu_input', include_collections=['gradients'] and "
        "SaveConfig(save_steps=range(10))."
    )
    advice = (
        "Use He initialisation with ReLU and Xavier with tanh, normalise the inputs, or add "
        "normalisation layers."
    )

    def set_up(self) -> None:
        super().set_up()
        self._variances: dict[str, list[tuple[float, Saved]]] = {}
        # For each loss: its best value, the step of that, and the saved steps since.
        self._losses: dict[tuple[str, str], tuple[float, int, int]] = {}
        self._loss_counts: Counter[tuple[str, str]] = Counter()
        self._kinds: dict[str, str] = {}
        self._checked: set[str] = set()

    def selection(self) -> tuple[list[str], list[str]]:
        return ["gradients", "losses"], [*self.activation_inputs_regex, LOSS_PATTERN]

    def collections(self) -> dict[str, dict[str, str]]:
        inputs = {"include_regex": ",".join(self.activation_inputs_regex)}
        early = {"save_steps": ",".join(map(str, range(min(self.steps, 100))))}
        return {self.name: inputs, "gradients": {}, "losses": early}

    def wants(self, name: str) -> bool:
        if self.source.in_collection(name, ["gradients"]):
            self._kinds[name] = "gradients"
        else:
            self._kinds[name] = (
                "variances" if matches(self.activation_inputs_regex, name) else "loss"
            )
        return super().wants(name)

    def look(self, tensor: Saved) -> None:
        if not tensor.in_training or tensor.at.mode_step >= self.steps:
            return
        kind = self._kinds[tensor.name]
        if kind == "gradients":
            self._look_at_gradient(tensor)
        elif kind == "loss":
            self._look_at_loss(tensor)
        elif (variance := exact_variance(tensor)) is None:
            self.without_value(tensor)
        else:
            place = Saved(tensor.name, tensor.worker, tensor.at, None, None)
            self._variances.setdefault(tensor.worker, []).append((variance, place))

    def end_step(self, step: int) -> None:
        while self._variances:
            layers = sorted(self._variances.pop(min(self._variances)), key=lambda layer: layer[0])
            (low, lowest), (high, highest) = layers[0], layers[-1]
            for _, layer in layers if len(layers) > 1 else ():
                self._note(layer, "variances")
            if len(layers) > 1 and high > self.threshold * low:
                ratio = high / low if low else math.inf
                message = (
                    f"Its variance is {high:.3g} and that of {lowest.name} is {low:.3g}: a ratio "
                    f"of {ratio:.3g}, above {self.threshold:g}."
                )
                # This is the cause, where the other two signs are its effects.
                self.suspects.clear()
                self.suspect(highest, message, ratio=ratio, threshold=self.threshold)

    def conclude(self) -> Finding:
        finding = super().conclude()
        missing = sorted({"variances", "gradients", "loss"} - self._checked)
        if finding.status is not Status.NO_ISSUES_FOUND or not missing:
            return finding
        message = f"{finding.message} Not checked, for lack of data: {', '.join(missing)}."
        return self.answer(finding.status, message, self.to_save, **finding.evidence)

    def _note(self, tensor: Saved, kind: str) -> None:
        self.judged(tensor)
        self._checked.add(kind)

    def _look_at_gradient(self, tensor: Saved) -> None:
        if (flat := tensor.flat) is None:
            return self.without_value(tensor)
        # A bias before a normalisation layer has no gradient, however well it is initialised.
        if flat.size < _PERCENTILE_VALUES or len(tensor.shape or ()) < 2:
            return
        self._note(tensor, "gradients")
        if not _spreads_clearly(flat, self.distribution_range):
            low, high = np.percentile(flat, [5, 95])
            if (spread := float(high - low)) < self.distribution_range:
                message = (
                    f"Its 5th and 95th percentiles are {spread:.3g} apart, below "
                    f"{self.distribution_range:g}."
                )
                self.suspect(
                    tensor, message, -spread, spread=spread, threshold=self.distribution_range
                )

    def _look_at_loss(self, tensor: Saved) -> None:
        if is_validation(tensor.name) or (loss := tensor.exact("mean")) is None:
            return
        best, at, since = self._losses.get(tensor.key, (math.inf, tensor.at.step, 0))
        best, at, since = (loss, tensor.at.step, 0) if loss < best else (best, at, since + 1)
        self._losses[tensor.key] = best, at, since
        self._loss_counts[tensor.key] += 1
        if self._loss_counts[tensor.key] > self.patience:
            self._note(tensor, "loss")
        if since >= self.patience:
            message = (
                f"It has not fallen below its {best:.4g} of step {at} for {since} saved steps."
            )
            self.suspect(tensor, message, -math.inf, best=best, loss=loss, since_step=at)


def _spreads_clearly(flat: np.ndarray, width: float) -> bool:
    """Whether over 5% of the values lie on each side of a gap this wide, found without sorting."""
    middle, needed = float(np.median(flat[:: max(flat.size // 255, 1)])), 0.05 * flat.size + 2
    below = above = 0
    for piece in pieces(flat.size):
        below += int(np.count_nonzero(flat[piece] < middle - 0.51 * width))
        above += int(np.count_nonzero(flat[piece] > middle + 0.51 * width))
        if min(below, above) > needed:
            return True
    return False
