"""Following a value that is not finite back to the operation of a traced step that made it."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.tensorflow.watching.readings import kind_between
from smdebug_lite.tensorflow.watching.side import Call, Trace

FINITE, INFINITE, NOT_A_NUMBER = range(3)
KINDS = ("", "inf", "NaN")

# An infinity from one of these is one that the code asks for, as in a mask.
_LITERALS = ("Const", "Fill")


class Cause(NamedTuple):
    """An operation, the kind of value that it made, and the largest finite one that it got."""

    operation: Any
    kind: str
    largest_input: float | None


class Provenance:
    """`observe` is for a SideRun, whose result goes to `read`."""

    def __init__(self) -> None:
        self.trace: Trace
        self._places: dict[str, int] = {}
        self._tensors: list[str] = []
        self._found: dict[str, tuple[int, float]] = {}

    def observe(self, trace: Trace) -> Any:
        """For each floating-point tensor: its least and its greatest value."""
        tf, operations = sys.modules["tensorflow"], trace.graph.get_operations()
        self.trace = trace
        self._places = {operation.name: place for place, operation in enumerate(operations)}
        tensors = self._upstream([trace.loss, *self.gradients()])
        self._tensors = [tensor.name for tensor in tensors]
        extremes = ([tf.reduce_min(tensor), tf.reduce_max(tensor)] for tensor in tensors)
        return [tf.cast(tf.stack(pair), tf.float64) for pair in extremes]

    def read(self, result: Any) -> None:
        """Take in what a run found."""
        for name, row in zip(self._tensors, result, strict=True):
            least, most = np.asarray(row).tolist()
            kind = KINDS.index(kind_between(least, most) or "")
            sizes = [abs(end) for end in (least, most) if math.isfinite(end)]
            self._found[name] = kind, max(sizes, default=-1.0)

    def gradients(self) -> list[Any]:
        """The tensors that the optimizers were given."""
        return [getattr(g, "values", g) for u in self.trace.updates for g in u.gradients]

    def cause_of(self, tensors: list[Any]) -> Cause | None:
        """Where the earliest of these that is not finite got so."""
        bad = [tensor for tensor in tensors if tensor is not None and self._kind(tensor)]
        if not bad:
            return None
        tensor = min(bad, key=self._place)
        while self._kind(tensor) == NOT_A_NUMBER:
            sources = self._sources(tensor, NOT_A_NUMBER)
            if not sources:
                break
            tensor = sources[0]
        maker = self._maker_of_infinity(tensor)
        tensor = tensor if maker is None else maker
        sizes = [self._found[t.name][1] for t in tensor.op.inputs if t.name in self._found]
        sizes = [size for size in sizes if size >= 0]
        return Cause(tensor.op, KINDS[self._kind(tensor)], max(sizes, default=None))

    def is_backward(self, operation: Any) -> bool:
        """Whether a tape made it."""
        return "gradient_tape/" in operation.name or "gradients/" in operation.name

    def call_of(self, operation: Any) -> Call | None:
        """The innermost call that made this operation, or the one that it differentiates."""
        if self.is_backward(operation):
            # A gradient's operations are named in the scope of the one that they differentiate.
            scope = operation.name.rpartition("gradient_tape/")[2]
            while (scope := scope.rpartition("/")[0]) and not (alike := self._in_scope(scope)):
                pass
            return self._call_at(alike) if scope else None
        return self._call_at([self._places[operation.name]])

    def _in_scope(self, scope: str) -> list[int]:
        places = self._places.items()
        own = [place for name, place in places if name.rpartition("/")[0] == scope]
        return [self._places[scope]] if scope in self._places else own

    def _call_at(self, places: list[int]) -> Call | None:
        calls = (c for c in self.trace.calls if any(place in c.operations for place in places))
        return next(calls, None)

    def _maker_of_infinity(self, tensor: Any) -> Any:
        """The first tensor on the way to this one that overflowed, or came in infinite."""
        waiting, seen, makers = self._sources(tensor, INFINITE), set(), []
        while waiting:
            if (current := waiting.pop()).name not in seen:
                seen.add(current.name)
                waiting += (sources := self._sources(current, INFINITE))
                if not sources and current.op.type not in _LITERALS:
                    makers.append(current)
        return min(makers, key=self._place, default=None)

    def _sources(self, tensor: Any, kind: int) -> list[Any]:
        return sorted((t for t in tensor.op.inputs if self._kind(t) == kind), key=self._place)

    def _kind(self, tensor: Any) -> int:
        return self._found.get(tensor.name, (FINITE, 0))[0]

    def _place(self, tensor: Any) -> int:
        return self._places[tensor.op.name]

    def _upstream(self, tensors: list[Any]) -> list[Any]:
        waiting, seen = [tensor for tensor in tensors if tensor is not None], {}
        while waiting:
            if (tensor := waiting.pop()).name not in seen:
                seen[tensor.name] = tensor
                waiting += tensor.op.inputs
        return [tensor for tensor in seen.values() if tensor.dtype.is_floating]
