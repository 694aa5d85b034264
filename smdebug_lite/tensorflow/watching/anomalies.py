"""Looking closely when a step turns bad: a value that is not finite, or a spike."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter

import numpy as np

from smdebug_lite.capture.flight import memory
from smdebug_lite.capture.flight.flight import Flight
from smdebug_lite.capture.flight.triggers import CoolDown
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.watching.origin import Investigation
from smdebug_lite.tensorflow.watching.probes import Probes
from smdebug_lite.tensorflow.watching.readings import Reading, kind_of

# The loss scaler skips a bad step, which is then no harm. So many in a row mean the job is stuck.
_SCALED_LOSSES = 5
_SCALED_GRADIENTS = 30

_STEPS_KEPT = 16
# The graph learns every so many steps what a spike is, and is told a little less than that.
_LIMIT_STEPS, _LIMIT_SHARE = 8, 0.9


class Anomalies:
    """`open_step` gives the current step, for captures to be saved into."""

    def __init__(
        self, flight: Flight, open_step: Callable[[], OpenStep | None], faults: Faults
    ) -> None:
        self._flight, self._open_step, self._faults = flight, open_step, faults
        self._earlier: deque[Reading] = deque(maxlen=_STEPS_KEPT)
        self._cool_down = CoolDown()
        self._recovered, self._scaled = True, False
        self._bad_losses = self._skips = 0
        self._earlier_batch_bytes = memory.EARLIER_BATCH_PART * memory.host_allowance()
        self._spike_limits, self._limits_until = (math.inf, math.inf), 0

    def limits(self, step: int) -> tuple[float, float, float]:
        """Whether to keep this step if it is not finite; and above which loss and norm to."""
        if step >= self._limits_until:
            loss, norm = self._flight.spike_limits(step, 0)
            self._spike_limits = _LIMIT_SHARE * loss, _LIMIT_SHARE * norm
            self._limits_until = step + _LIMIT_STEPS
        nearly = self._bad_losses >= _SCALED_LOSSES - 1 or self._skips >= _SCALED_GRADIENTS - 1
        keep = self._may_report(step) and (nearly or not self._scaled)
        return float(keep), *self._spike_limits

    def examine(self, reading: Reading, probes: Probes) -> None:
        """A step has run, and its vitals are recorded."""
        loss, norm = reading.loss, reading.gradient_norm()
        bad_loss = loss is not None and not math.isfinite(loss)
        self._scaled = reading.scaled
        self._bad_losses = self._bad_losses + 1 if bad_loss else 0
        self._skips = self._skips + 1 if reading.skipped else 0
        try:
            if bad_loss or norm == math.inf or reading.skipped:
                if self._may_report(reading.step) and self._counts(reading, bad_loss, probes):
                    self._report_origin(reading, probes)
            else:
                self._recovered = True
                loss = math.nan if loss is None else loss
                if incident := self._flight.spike(reading.step, 0, loss, norm):
                    self._limits_until = 0
                    self._flight.report(incident, self._open_step(), *_of_spike(reading, probes))
        except Exception as error:
            self._faults.report("incidents not reported", "Cannot look into a bad step", error)
        if self._earlier:
            self._earlier[-1].batch = self._earlier[-1].kept = None
        if reading.looked_finite:
            reading.kept = None
        if reading.batch is not None and _nbytes(reading.batch) > self._earlier_batch_bytes:
            reading.batch = None  # Keras is about to fetch the next.
        self._earlier.append(reading)

    def let_go(self) -> None:
        """Hold no tensors of the model."""
        for reading in self._earlier:
            reading.variables, reading.batch, reading.kept = (), None, None

    def _counts(self, reading: Reading, bad_loss: bool, probes: Probes) -> bool:
        if reading.scaled:
            return self._bad_losses >= _SCALED_LOSSES or self._skips >= _SCALED_GRADIENTS
        # A norm overflows sooner than the values do. A bad gradient has spoiled its weight by now.
        gradients = [gradient for _, gradient in reading.kept.gradients] if reading.kept else []
        return bad_loss or any(map(kind_of, gradients or probes.parameters))

    def _may_report(self, step: int) -> bool:
        # Until the job has recovered it is the same fault; and replays are costly.
        return self._recovered and not self._cool_down.is_on(step)

    def _report_origin(self, reading: Reading, probes: Probes) -> None:
        self._recovered = False
        self._cool_down.allows(reading.step)
        probes.update()
        earlier = list(self._earlier)
        budget, start = self._flight.budget, perf_counter()
        investigation = Investigation(probes, budget.seconds_for_incident())
        incident, groups = investigation.of(reading, earlier[-1] if earlier else None)
        budget.charge(perf_counter() - start)
        norms = [r.norms_by_variable() for r in earlier]
        table = [
            [row.get(id(variable), math.nan) for variable in probes.parameters] for row in norms
        ]
        history = {
            "history/steps": np.array([r.step for r in earlier], np.int64),
            "history/losses": np.array([r.loss for r in earlier], float),
            "history/parameters": np.array(probes.layout.layers),
            "history/gradient_norms": np.array(table, np.float32),
        }
        self._flight.report(
            incident, self._open_step(), *groups, (history if earlier else {}, False)
        )


def _nbytes(batch: object) -> int:
    return sum(map(memory.dense_bytes, filter(values.is_tensor, values.leaves(batch))))


def _of_spike(reading: Reading, probes: Probes) -> list[tuple[dict[str, np.ndarray], bool]]:
    groups = [(reading.batch_tensors(), True)]
    if kept := reading.kept:
        names = dict(zip(map(id, probes.parameters), probes.layout.layers, strict=True))
        for prefix, pairs in (("gradient/", kept.gradients), ("", kept.state)):
            named = {prefix + names[id(v)]: values.as_numpy(a) for v, a in pairs if id(v) in names}
            groups.append((named, False))
    return groups
