"""Where a NaN or an infinity began.

A replay with the variables that the step saw names the layer and the operation. A layer whose
weights were spoiled earlier is never blamed.
"""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import numpy as np

from smdebug_lite.capture.flight.model_access import (
    INPUT_BATCH,
    LOSS_FUNCTION,
    Group,
    Origin,
    listed,
)
from smdebug_lite.core.vitals import Incident
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.names import own_path
from smdebug_lite.tensorflow.watching.probes import Probes
from smdebug_lite.tensorflow.watching.provenance import Cause, Provenance
from smdebug_lite.tensorflow.watching.readings import Reading, can_keep, kind_of
from smdebug_lite.tensorflow.watching.side import Call, SideRun, Trace, Unsafe


class Investigation:
    """Of one step that is not finite. It has so many `seconds`."""

    def __init__(self, probes: Probes, seconds: float) -> None:
        self._probes, self._deadline = probes, time.perf_counter() + seconds
        self._not_replayed: str | None = "its weights from before the update were not kept"
        if not can_keep(4 * sum(probes.layout.sizes)):
            self._not_replayed = "a copy of its weights would not fit the memory budget"

    def of(self, reading: Reading, previous: Reading | None) -> Origin:
        """`previous` is the step before."""
        if spoiled := self._spoiled(reading):
            return self._of_spoiled_weights(reading, previous, spoiled)
        origin = self._by_replay(reading) or self._in_batch(reading, None)
        if origin:
            return origin
        why = "running it again gave finite values"
        if self._not_replayed:
            why = f"the step was not run again, because {self._not_replayed}"
        if not reading.has_loss or math.isfinite(reading.loss):
            message = f"The loss is finite, but gradients are not. The layer is unknown: {why}."
            return self._origin(reading, "backward", None, message)
        message = f"The loss is {reading.loss}. Origin unknown: {why}."
        return self._origin(reading, "unknown", None, message)

    def _spoiled(self, reading: Reading) -> list[str]:
        """The parameters that were not finite when the step began."""
        if reading.kept is None:
            return []
        seen = {id(variable): value for variable, value in reading.kept.state}
        named = zip(self._probes.layout.layers, self._probes.parameters, strict=True)
        return [name for name, v in named if v.trainable and kind_of(seen.get(id(v), v))]

    def _of_spoiled_weights(
        self, reading: Reading, previous: Reading | None, spoiled: list[str]
    ) -> Origin:
        evidence = {"parameters": listed(spoiled), "parameter_count": len(spoiled)}
        if previous and not previous.looked_finite and (origin := self._by_replay(previous)):
            return origin
        if previous is None or (self._not_replayed and not previous.looked_finite):
            when = "after the step before" if previous else "before the first step"
            message = f"{spoiled[0]} was not finite {when}. Origin unknown."
            return self._origin(reading, "unknown", spoiled[0], message, evidence)
        more = f", nor were {len(spoiled) - 1} more" if spoiled[1:] else ""
        checked = "gradients" if previous.norms or previous.kept else "the one gradient checked"
        message = (
            f"The loss and {checked} were finite, but after the optimizer's update "
            f"{spoiled[0]} was not{more}."
        )
        return self._origin(previous, "optimizer", spoiled[0], message, evidence)

    def _by_replay(self, reading: Reading) -> Origin | None:
        if reading.kept is None or reading.batch is None:
            return None
        if not self._has_time_to_trace():
            self._not_replayed = "that would take longer than the budget allows"
            return None
        probes, provenance, state = self._probes, Provenance(), reading.kept.state
        try:
            run = SideRun(probes.watched, probes.layers, provenance.observe, reading.batch)
            provenance.read(run.run(reading.batch, state))
        except Unsafe as why:
            self._not_replayed = str(why)
            return None
        except Exception as error:  # Out of memory, for one.
            self._not_replayed = f"that raised {type(error).__name__}"
            return None
        self._not_replayed = None
        cause = provenance.cause_of([provenance.trace.loss])
        cause = cause or provenance.cause_of(provenance.gradients())
        if cause is None:
            return None
        if cause.operation.type == "Placeholder" and (origin := self._in_batch(reading, cause)):
            return origin
        return self._from_cause(reading, provenance, cause)

    def _has_time_to_trace(self) -> bool:
        return time.perf_counter() + self._probes.tracing_seconds() < self._deadline

    def _from_cause(self, reading: Reading, provenance: Provenance, cause: Cause) -> Origin:
        operation, size = cause.operation, cause.largest_input
        call, backward = provenance.call_of(operation), provenance.is_backward(operation)
        evidence = {"value": cause.kind, "operation": operation.type, "largest_input": size}
        made = f"made {cause.kind}"
        made += "." if size is None else f", from values of size up to {size:.3g}."
        if operation.type == "ReadVariableOp":
            made = f"read a variable that holds {cause.kind}."
        if call is None:
            part = "the gradient of the loss function" if backward else "the loss function"
            message = f"The model's output is sound, but `{operation.type}` in {part} {made}"
            return self._origin(reading, "loss", LOSS_FUNCTION, message, evidence)
        phase, where = "backward" if backward else "forward", self._probes.layer_name(call.layer)
        kind = type(call.layer).__name__
        message = f"In the {phase} pass, `{operation.type}` in {where} ({kind}) {made}"
        origin = self._origin(reading, phase, where, message, evidence)
        origin.groups[:0] = self._of_layer(reading, provenance.trace.calls, call)
        return origin

    def _of_layer(self, reading: Reading, calls: list[Call], call: Call) -> list[Group]:
        """The layer's inputs, and its variables as the step saw them."""
        assert reading.kept
        probes, number = self._probes, next(n for n, c in enumerate(calls) if c is call)

        def inputs_of(trace: Trace) -> list[Any]:
            return trace.calls[number].inputs

        inputs = {}
        with contextlib.suppress(Exception):  # The origin is known, and the batch leads to these.
            if self._has_time_to_trace():
                run = SideRun(probes.watched, probes.layers, inputs_of, reading.batch)
                found = enumerate(run.run(reading.batch, reading.kept.state))
                inputs = {f"origin/input_{n}": values.on_host(tensor) for n, tensor in found}
        seen = {id(variable): value for variable, value in reading.kept.state}
        prefix, weights = f"{probes.layer_name(call.layer)}/", call.layer.weights
        state = {
            f"origin/{probes.catalog.weight(v).path.removeprefix(prefix)}": seen.get(id(v), v)
            for v in weights
        }
        seeds = [v for v in call.layer.variables if own_path(v).endswith("seed_generator_state")]
        if seeds:
            state["random_state"] = np.stack([values.as_numpy(seen.get(id(v), v)) for v in seeds])
        return [(inputs, True), ({n: values.as_numpy(v) for n, v in state.items()}, False)]

    def _in_batch(self, reading: Reading, cause: Cause | None) -> Origin | None:
        for name, array in reading.batch_tensors().items():
            kind, name = kind_of(array), name.removeprefix("batch/")
            if kind and (cause is None or kind == cause.kind):
                within = tuple(range(1, array.ndim))
                finite = np.isfinite(array.min(within)) & np.isfinite(array.max(within))
                rows = np.flatnonzero(~finite).tolist()
                evidence = {"tensor": name, "value": kind, "rows": listed(rows)}
                message = f"The batch holds {kind}, in row {rows[0]} of {name}."
                return self._origin(reading, "batch", INPUT_BATCH, message, evidence)
        return None

    def _origin(
        self, reading: Reading, phase: str, where: str | None, message: str, evidence: Any = None
    ) -> Origin:
        evidence = {
            **(evidence or {}),
            "loss": reading.loss if reading.has_loss else None,
            "replayed": not self._not_replayed,
        }
        incident = Incident("non_finite", reading.at.mode_step, message, phase, where, evidence)
        return Origin(incident, [(reading.batch_tensors(), True)])
