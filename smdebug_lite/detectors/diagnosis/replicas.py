"""Copies of a model that should hold the same weights, bit for bit, and do not."""

from __future__ import annotations

from itertools import compress

import numpy as np

from smdebug_lite.core.vitals import FINGERPRINT, PARAMETERS
from smdebug_lite.detectors.detector import some
from smdebug_lite.detectors.diagnosis.check import Check, Scope, layer_of
from smdebug_lite.detectors.diagnosis.histories import History, Table, in_runs, named
from smdebug_lite.detectors.diagnosis.parameters import IDLE
from smdebug_lite.detectors.findings import Finding

_MAX_SAMPLES = 256
_LEAST_SAMPLES = 4
_NAMES_LISTED = 20


class _Pair:
    """A replica beside the one that it is held against, in the parameters that both hold alike."""

    def __init__(self, history: History, table: Table, other: History, other_table: Table) -> None:
        self.history, self.other, self.steps = history, other, table.steps
        own_shards, shards = (c.vitals(PARAMETERS).shards for c in (history, other))
        places = {name: place for place, name in enumerate(other_table.layers)}
        shared = [
            name in places and own_shards.get(name) == shards.get(name) for name in table.layers
        ]
        self.names = list(compress(table.layers, shared))
        self._tables = (table, shared), (other_table, [places[name] for name in self.names])
        own, theirs = self.column(FINGERPRINT)
        # A NaN, which spoils each replica in its own way, is a finding of its own.
        sound = np.isfinite(own - theirs) & ~np.isinf(sum(self.column("gradient_norm")))
        self.differs = sound & (own != theirs)

    def column(self, name: str) -> list[np.ndarray]:
        """Its values, and the other's."""
        return [table[name][:, places] for table, places in self._tables]

    def apart(self) -> np.ndarray:
        """Which parameters differ for good, though they are meant to be copies."""
        lasting = self.differs[-_LEAST_SAMPLES:].all(0)
        if not lasting.any():
            return lasting
        # A layer that starts out different is split by hand, unless it gets the same gradients.
        own, theirs = self.column("gradient_norm")
        same = (own > 0) & (own == theirs)
        synchronized = same.sum(0) >= np.maximum(_LEAST_SAMPLES, 0.9 * (own > 0).sum(0))
        split = {layer_of(name) for name in compress(self.names, self.differs[0] & ~synchronized)}
        return lasting & [not (layer_of(name) in split or IDLE.search(name)) for name in self.names]


def _replica_drift(first: History) -> Finding | None:
    histories = [c for c in first.workers.latest if FINGERPRINT in c.vitals(PARAMETERS).columns]
    if len(histories) < 2:
        return None
    rows = first.workers.common_rows(histories, PARAMETERS, lambda n: in_runs(n, _MAX_SAMPLES, 4))
    if len(rows[0]) <= _LEAST_SAMPLES:
        return None
    # Each is held against the first that has the same shards; and that one against the very first.
    firsts: dict[tuple[tuple[str, str], ...], tuple[History, Table]] = {}
    drifted: dict[str, list[History]] = {}
    earliest: tuple[int, _Pair, np.ndarray] | None = None
    for history, own in zip(histories, rows, strict=True):
        table, shards = (
            history.layers_at(PARAMETERS, own),
            tuple(history.vitals(PARAMETERS).shards.items()),
        )
        other = firsts.get(shards) or next(iter(firsts.values()), None)
        firsts.setdefault(shards, (history, table))
        if other and (apart := (pair := _Pair(history, table, *other)).apart()).any():
            drifted.setdefault(pair.other.worker, []).append(history)
            equal = np.flatnonzero(~pair.differs[:, apart].any(1))
            row = int(equal[-1]) + 1 if len(equal) else 0
            if earliest is None or row < earliest[0]:
                earliest = row, pair, apart
    if earliest is None:
        return None
    return _finding(*earliest, drifted[earliest[1].other.worker], histories)


def _finding(
    row: int, pair: _Pair, apart: np.ndarray, drifted: list[History], histories: list[History]
) -> Finding:
    names = list(compress(pair.names, apart))
    origin = next(compress(pair.names, apart & pair.differs[row]))
    odd, other = pair.history, pair.other
    if len(drifted) > 1 and _agree(drifted, origin) and 2 * len(drifted) > len(histories):
        odd, other, drifted = other, odd, [other]  # The first worker is the odd one out.
    step = pair.steps[row]
    message = f"The weights of {named(drifted)} differ from {other.worker}'s in {some(names)}"
    if row:
        message += f". They were still equal at step {pair.steps[row - 1]}."
    else:
        message += ", and did from the start."
    own, theirs = (values[-1, apart] for values in pair.column("weight_norm"))
    if gap := float(np.fmax.reduce(np.abs(own - theirs) / np.fmax(own, theirs), initial=0)):
        message += f" Their norms are now up to {100 * gap:.2g}% apart."
    advice = (
        "Call the DDP wrapper and not its .module, leave no_sync() before each update, and step, "
        "clip and schedule alike on every rank."
        if row
        else "Wrap the model in DDP, or broadcast its weights, after loading or changing them."
    )
    evidence = {
        "parameters": names[:_NAMES_LISTED],
        "parameter_count": len(names),
        "workers": [history.worker for history in drifted[:_NAMES_LISTED]],
        "norm_gap": gap,
    }
    return odd.issue("ReplicaDrift", step, layer_of(origin), message, advice, **evidence)


def _agree(histories: list[History], name: str) -> bool:
    """Whether these replicas hold the same value of a parameter, at their last common sample."""
    rows = histories[0].workers.common_rows(histories, PARAMETERS, lambda n: np.arange(n)[-1:])
    tables = (
        history.layers_at(PARAMETERS, own) for history, own in zip(histories, rows, strict=True)
    )
    held = (t[FINGERPRINT][0, t.layers.index(name)] for t in tables if name in t.layers)
    return len(set(held)) == 1


REPLICA_DRIFT = Check(
    "ReplicaDrift",
    "The workers' copies of the weights are no longer the same.",
    _replica_drift,
    20,
    table=PARAMETERS,
    scope=Scope.ACROSS,
)
