"""What the first difference implies. It claims no more than the values before it have shown."""

from __future__ import annotations

import math
from functools import cached_property

from smdebug_lite.core.vitals import ACTIVATIONS
from smdebug_lite.diff.order import Stage, is_learning_rate
from smdebug_lite.diff.results import Place
from smdebug_lite.diff.walk import Walk

# One update does not move a layer's weights this far, relative to their norm. Another seed does.
_UNRELATED = 0.5
# Gradients below the first that differ by more than the second, relatively, are rounding errors.
_TINY, _NOISE = 1e-5, 0.005

_SAVE_ALL = "Record both with save_all=True to narrow it down."
_DATA = "Different data: check the order of batches, the seed, augmentation and preprocessing."
_INITIAL = (
    "Different initial weights: check the seed, the order in which layers are made, and the "
    "checkpoint."
)
_OPTIMIZER = "check its kind, learning rate, momentum, weight decay and clipping."


def meaning_of(walk: Walk) -> str:
    """One line on the first difference of a walk that found one."""
    place, gap = walk.differences[0].place, walk.differences[0].gap
    assert walk.first
    stage = walk.first[1]
    if gap.in_shape:
        if stage in (Stage.INPUTS, Stage.TARGETS):
            return "Different data: check the batch size and the preprocessing."
        if stage in (Stage.WEIGHTS, Stage.UPDATED_WEIGHTS, Stage.BACKWARD):
            return "The models are built differently, or this name stands for another layer in B."
        return "The layers or the batches have different sizes."
    if stage in (Stage.WEIGHTS, Stage.UPDATED_WEIGHTS) and (noise := _noise_gradients(walk)):
        return (
            "Its gradient here was a rounding error ({:.2g} in A, {:.2g} in B), which an optimizer "
            "such as Adam magnifies. That is usual for a bias that has no effect: raise --atol, "
            "or --ignore it."
        ).format(*noise)
    computed = stage not in (Stage.INPUTS, Stage.TARGETS) and not is_learning_rate(place.name)
    if computed and gap.is_slight and walk.first_inexact:
        return (
            "This is barely past the tolerance: rounding errors have grown, or a small change "
            f"has. It began with {walk.first_inexact[1]}."
        )
    return _Evidence(walk, place, stage).meaning()


def _noise_gradients(walk: Walk) -> tuple[float, float] | None:
    """The last gradients of the weight that differs, if they agreed only in being all but zero."""
    place, gap = walk.differences[0].place, walk.differences[0].gap
    found = []
    for name, pair in walk.inexact_gradients.items():
        if place.kind == "tensor" and walk.a.parse(name).path == walk.a.parse(place.name).path:
            a, b = pair.a.value(), pair.b.value()
            if a is not None and b is not None and a.shape == b.shape == gap.shape_a:
                found.append((a[gap.index].item(), b[gap.index].item()))
    for track in walk.tracks:
        is_own = (track.place.name, track.place.figure) == (place.name, "gradient_norm")
        if is_own and (rows := track.rows_before(walk.first)):
            found.append((track.a[rows - 1].item(), track.b[rows - 1].item()))
    for a, b in found:
        if (size := max(abs(a), abs(b))) < _TINY and abs(a - b) > _NOISE * size:
            return a, b
    return None


class _Evidence:
    """What agreed on the step of the first difference, and on the one before."""

    def __init__(self, walk: Walk, place: Place, stage: Stage) -> None:
        assert walk.first
        self._walk, self._place, self._stage = walk, place, stage
        step = walk.first[0]
        self._now = {own: found for own, (at, found) in walk.agreed.items() if at[0] == step}
        self._earlier = {own: found for own, (at, found) in walk.agreed.items() if at[0] != step}
        self._at_start = place.step == 0 and (place.mode != "EVAL" or step == 0)

    def meaning(self) -> str:
        place, stage = self._place, self._stage
        if stage in (Stage.INPUTS, Stage.TARGETS):
            return _DATA if stage is Stage.INPUTS else "Different labels, or other targets."
        if is_learning_rate(place.name):
            return "Different learning rates: check the optimizer's, and its schedule."
        if place.figure == "trainable":
            return "This parameter is frozen in one run and trained in the other."
        if without := self._without_gradient():
            return (
                f"This parameter gets no gradient in {without}: it is frozen, detached or unused."
            )
        if stage is Stage.WEIGHTS:
            return self._weights()
        if stage is Stage.LOGS:
            if self._now or place.name == "evaluation loss":
                return "What is logged or evaluated differs, while training agreed up to here."
            return f"A logged value differs. {_SAVE_ALL}"
        unexplained = stage is Stage.FORWARD or Stage.FORWARD not in self._now
        if self._at_start and unexplained and (weights := self._unrelated_weights()):
            return f"{_INITIAL} After this step, {weights} has nothing in common."
        if stage is Stage.FORWARD:
            return self._forward()
        if stage is Stage.LOSS and Stage.FORWARD in self._now:
            return self._loss()
        if stage is Stage.BACKWARD and self._now.keys() & {Stage.LOSS, Stage.FORWARD}:
            before = "The loss" if Stage.LOSS in self._now else "The forward pass"
            return (
                f"{before} agreed, so the backward pass differs, between here and the loss: look "
                "for a detach or a custom gradient, or for clipping, accumulation or a missing "
                "zero_grad."
            )
        if stage > Stage.BACKWARD and Stage.BACKWARD in self._now:
            return f"The gradients agreed, so the optimizer differs: {_OPTIMIZER}"
        if stage > Stage.BACKWARD and Stage.LOSS in self._now:
            return "The loss agreed, so the backward pass or the optimizer differs."
        return self._unknown()

    def _weights(self) -> str:
        if self._at_start:
            return _INITIAL
        if self._just_before(Stage.BACKWARD):
            return f"The last step's gradients agreed, so the optimizer differs: {_OPTIMIZER}"
        if self._just_before(Stage.LOSS):
            return "The last step's loss agreed, so the backward pass or the optimizer differs."
        return self._unknown()

    def _loss(self) -> str:
        last, side = self._now[Stage.FORWARD], self._walk.a
        labels = Stage.TARGETS in self._now or "labels" in self._walk.pairing.tensors
        doubt = "" if labels else ", or the labels do"
        owner = side.parse(last.name).path
        if owner in (*side.roots, side.parse(self._place.name).path, "predictions"):
            return (
                f"The forward pass agreed, so the loss function differs{doubt}: check its "
                "reduction, weights and added terms."
            )
        return f"The loss function differs, or what is computed after {last.name}{doubt}."

    def _without_gradient(self) -> str | None:
        """The run in which this parameter has no gradient, though it has one in the other."""
        walk, place = self._walk, self._place
        if place.figure == "gradient_norm":
            gap = walk.differences[0].gap
            return "A" if math.isnan(gap.a) else "B" if math.isnan(gap.b) else None
        if self._stage is Stage.UPDATED_WEIGHTS or (self._stage is Stage.WEIGHTS and place.step):
            lacking = []
            for side, name in ((walk.a, place.name), (walk.b, place.name_in_b)):
                paths = {side.parse(n).path for n in side.names if side.stage(n) is Stage.BACKWARD}
                if not paths:
                    return None
                lacking += [side.label] * (side.parse(name).path not in paths)
            return lacking[0] if len(lacking) == 1 else None
        return None

    def _forward(self) -> str:
        parse = self._walk.a.parse
        own, last = parse(self._place.name), self._now.get(Stage.FORWARD)
        same_weights = Stage.WEIGHTS in self._now or self._just_before(Stage.UPDATED_WEIGHTS)
        same_weights |= self._at_start and self._weights_are_close()
        if not same_weights and (advice := self._unsaved_steps()):
            return advice
        if self._place.kind == "vital":
            is_first = [self._place.name] == self._walk.a.vitals(ACTIVATIONS).layers[:1]
            other = "the data" if is_first else "the code just before it"
            doubt = "" if same_weights else ", or weights that were not sampled"
            return f"This layer differs, or {other}{doubt}."
        if last is None and Stage.INPUTS not in self._now:
            if own.is_input and own.is_activation:
                return f"The first saved input differs. {_DATA}"
            if same_weights:
                return "The weights agreed, so the data differs, or a layer up to this one."
            return self._unknown()
        doubt = "" if same_weights else ", or else in weights that were not compared"
        before = last and parse(last.name)
        if before and before.is_input and before.path == own.path and not own.is_input:
            return (
                f"{own.path} makes another output from the same input. It differs in its code, "
                f"arguments, mode, buffers or random numbers{doubt}."
            )
        since = last.name if last else "the batch"
        return f"What is computed between {since} and here differs{doubt}."

    def _unknown(self) -> str:
        """Too little was saved to say."""
        if advice := self._unsaved_steps():
            return advice
        if Stage.WEIGHTS in self._now:
            return f"The weights agreed, so the data or the computation differs. {_SAVE_ALL}"
        return f"The cause may be in the weights, the data or the computation. {_SAVE_ALL}"

    def _unsaved_steps(self) -> str | None:
        place = self._place
        known = [
            found.step
            for found in self._earlier.values()
            if found.mode == place.mode and found.step < place.step
        ]
        start = max(known, default=0)
        if place.step - start > bool(known):
            return (
                f"The cause lies in steps {start} to {place.step}, which were not all saved. "
                "Record both with save_all=True and SaveConfig(save_interval=1, "
                f"start_step={start}, end_step={place.step + 1})."
            )
        return None

    def _just_before(self, stage: Stage) -> bool:
        found, place = self._earlier.get(stage), self._place
        return found is not None and (found.mode, found.step + 1) == (place.mode, place.step)

    def _weights_are_close(self) -> bool:
        return any(distance < _UNRELATED for _, distance in self._updated_weights)

    def _unrelated_weights(self) -> str | None:
        return next((n for n, distance in self._updated_weights if distance >= _UNRELATED), None)

    @cached_property
    def _updated_weights(self) -> list[tuple[str, float]]:
        """How far apart this layer's first matrix is after the step, or else the model's.

        Keras' `fit` saves weights only after the update, so this is the one look ahead.
        """
        walk, pair = self._walk, self._walk.first_pair
        if pair is None:
            return []
        own = walk.a.parse(pair.a.name)
        for other in walk.pairs_of_step(pair):
            name = other.a.name
            if (
                other.position[1] is Stage.UPDATED_WEIGHTS
                and not walk.a.source.in_collection(name, ("biases",))
                and (not own.is_activation or walk.a.parse(name).layer == own.layer)
                and (outcome := walk.examine(other))
            ):
                gap = outcome.gap
                if gap is None:
                    return [(name, 0.0)]
                if gap.size != 1:  # Weights that a NaN has spoiled tell nothing.
                    return [(name, gap.relative)] if gap.relative else []
        return []
