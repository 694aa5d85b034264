"""Rules that compare a tensor with its earlier self, or with its twin in another run."""

from __future__ import annotations

import math

import numpy as np

from smdebug_lite.detectors.builtin.base import Selecting, TensorRule
from smdebug_lite.detectors.detector import count, counted, flag, names, number
from smdebug_lite.detectors.source import ROUGHNESS, Saved, Source, pieces
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage.store import location


def all_close(new: np.ndarray, old: np.ndarray, rtol: float, atol: float, equal_nan: bool) -> bool:
    """As `numpy.allclose` on two flat arrays, but it stops at the first difference."""
    if new.size != old.size:
        return False
    # Nearly always the first pair settles it, and NumPy takes far longer to say so.
    first, was = new.item(0), old.item(0)
    if abs(first - was) > 2 * (atol + rtol * abs(was)):
        return False
    return all(np.allclose(new[p], old[p], rtol, atol, equal_nan) for p in pieces(new.size))


class UnchangedTensor(Selecting):
    """A tensor stays the same over `num_steps` saved training steps.

    Each saved training step is compared with the one before. Evaluation steps are left out.
    """

    num_steps: int = count(3, "How many saved steps in a row must be alike.", low=2)
    rtol: float = number(1e-5, "The relative tolerance of numpy.allclose.")
    atol: float = number(1e-8, "The absolute tolerance of numpy.allclose.")
    equal_nan: bool = flag(False, "Whether NaN equals NaN.")

    too_few = "Fewer training steps were saved than num_steps."
    advice = (
        "If it should learn, check that it is in the optimizer, that it requires a gradient, "
        "that nothing detaches it, and that the learning rate is above zero."
    )

    def set_up(self) -> None:
        super().set_up()
        # For each tensor: the steps seen, the steps in a row that were alike, and their first.
        self._counts: dict[tuple[str, str], tuple[int, int, int]] = {}

    def look(self, tensor: Saved) -> None:
        if not tensor.in_training:
            return
        if (flat := tensor.flat) is None:
            return self.without_value(tensor)
        key, step = tensor.key, tensor.at.step
        seen, alike, since = self._counts.get(key, (0, 0, step))
        before = self.kept[key].flat if seen else None
        if before is None or not all_close(flat, before, self.rtol, self.atol, self.equal_nan):
            alike, since = 0, step
        self.kept[key], self._counts[key] = tensor, (seen + 1, alike + 1, since)
        if seen + 1 >= self.num_steps:
            self.judged(tensor)
        if alike + 1 >= self.num_steps:
            message = (
                f"It has not changed over {alike + 1} saved steps, since step {since} "
                f"(rtol {self.rtol:g}, atol {self.atol:g})."
            )
            self.suspect(tensor, message, since_step=since, saved_steps=alike + 1)


class WeightUpdateRatio(TensorRule):
    """The update of a weight, relative to the weight, is too large or too small.

    A ratio of L2 norms, between training steps. With `num_steps`, one comparison per that many
    steps. A weight that was all zero is skipped.
    """

    num_steps: int | None = count(None, "Steps between comparisons; by default, each saved step.")
    large_threshold: float = number(10.0, "The largest ratio that passes.")
    small_threshold: float = number(1e-8, "The smallest ratio that passes.")
    epsilon: float = number(1e-9, "Added to the weight's norm before dividing by it.")

    subject = "weight"
    to_save = "Record with include_collections=['weights']."
    too_few = "No weight was saved at two training steps far enough apart."
    advice = (
        "For a large update, lower the learning rate or clip gradients. For a small one, raise "
        "the rate, and check that the weight is in the optimizer and gets a gradient."
    )

    def selection(self) -> tuple[list[str], list[str]]:
        return ["weights"], []

    def look(self, tensor: Saved) -> None:
        before = self.kept.get(tensor.key)
        apart = tensor.at.mode_step - before.at.mode_step if before else math.inf
        if not tensor.in_training or 0 < apart < (self.num_steps or 1):
            return
        if (new := tensor.flat) is None:
            return self.without_value(tensor)
        self.kept[tensor.key] = tensor
        tensor.squares()  # Now, while the value is in the processor's cache.
        if before is None or apart <= 0 or (old := before.flat) is None or old.size != new.size:
            return
        if self._passes_clearly(new, old, tensor.squares(), before.squares()):
            return self.judged(tensor)
        norm = before.exact("l2") or 0.0
        if norm == 0:  # Any first update of a weight that starts at zero would be infinite.
            return
        self.judged(tensor)
        changes = (np.subtract(new[p], old[p], dtype=np.float64) for p in pieces(new.size))
        ratio = math.hypot(*(float(np.linalg.norm(c)) for c in changes)) / (norm + self.epsilon)
        if not self.small_threshold <= ratio <= self.large_threshold:
            small = ratio < self.small_threshold
            side, bound = (
                ("below", self.small_threshold) if small else ("above", self.large_threshold)
            )
            message = f"Since step {before.at.step} it changed by {ratio:.3g} times its norm"
            message += "." if math.isnan(ratio) else f", {side} {bound:g}."
            rank = 0 if small else ratio
            self.suspect(
                tensor, message, rank, ratio=ratio, threshold=bound, since_step=before.at.step
            )

    def _passes_clearly(self, new: np.ndarray, old: np.ndarray, now: float, was: float) -> bool:
        if not (1e-20 < was < math.inf and now < math.inf):
            return False
        norm = math.sqrt(was) + self.epsilon
        # No update is larger than the two norms together, or smaller than any part of it.
        bounded = (math.sqrt(now) + norm) * (1 + ROUGHNESS) < self.large_threshold * norm
        least, squares = (self.small_threshold * norm * (1 + ROUGHNESS)) ** 2, 0.0
        if bounded and (new.item(0) - old.item(0)) ** 2 > least:
            return True
        for piece in pieces(new.size):
            change = new[piece] - old[piece]
            squares += float(change.dot(change))
            if bounded and squares > least:
                return True
        return least < squares < (self.large_threshold * norm * (1 - ROUGHNESS)) ** 2


class SimilarAcrossRuns(Selecting):
    """After step 0, all chosen tensors of a step are the same as in another run.

    Likeness fires: all tensors of a step agree within `rtol` and `atol`. Step 0 is left out, since
    equal seeds start alike.
    """

    other_trials: list[str] = names(None, "The folders of finished runs to compare with. Required.")
    rtol: float = number(1e-5, "The relative tolerance of numpy.allclose.")
    atol: float = number(1e-8, "The absolute tolerance of numpy.allclose.")

    default_collections = ("all",)
    too_few = "No step after step 0 has one of these tensors, as a value, in both runs."
    to_save_more = "Record both runs with the same collections and the same save_interval."
    advice = (
        "If the runs were meant to differ, the changed setting or seed is not reaching the "
        "training code."
    )

    def set_up(self) -> None:
        super().set_up()
        if not self.other_trials:
            raise SMDebugValueError("name the run to compare with, as in other_trials=runs/a.")
        self.other_trials = [location("other_trials", path) for path in self.other_trials]
        # For each other run, the tensors of this step that were alike; None once one differs.
        self._alike: dict[Source, list[Saved] | None] = {}

    def collections(self) -> dict[str, dict[str, str]]:
        return super().collections() if self.collection_names or self.tensor_regex else {}

    def begin(self) -> None:
        self._alike = {Source(path): [] for path in self.other_trials}
        for other in self._alike:
            other.require_data()

    def look(self, tensor: Saved) -> None:
        step = tensor.at.step
        for other, alike in self._alike.items() if step else ():
            if alike is not None and (twin := other.find(tensor.name, tensor.worker, step)):
                if (ours := tensor.flat) is None or (theirs := twin.flat) is None:
                    self.without_value(tensor if ours is None else twin)
                    continue
                self.judged(tensor)
                if all_close(ours, theirs, self.rtol, self.atol, equal_nan=True):
                    alike.append(Saved(tensor.name, tensor.worker, tensor.at, None, None))
                else:
                    self._alike[other] = None

    def end_step(self, step: int) -> None:
        for other, alike in self._alike.items():
            if alike:
                message = (
                    f"Every tensor compared ({counted(len(alike), 'tensor')}) is the same as in "
                    f"{other.path} (rtol {self.rtol:g}, atol {self.atol:g})."
                )
                self.suspect(alike[0], message, other_run=other.path, tensors=len(alike))
            self._alike[other] = []
            other.reader.end_step()
