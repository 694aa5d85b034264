"""Which of a graph's tensors one `session.run` can also return, without doing anything else.

An extra fetch must need no other feed, take no batch from an iterator, draw no random number and
apply no update. So it is either computed by the run anyway, or follows from what is by operations
that have no state.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from smdebug_lite.tensorflow.effects import READS

_HANDLES = ("VarHandleOp", "VariableV2")
_FEEDS = ("Placeholder", "PlaceholderV2")


def elements(graph: Any, structure: Any) -> list[Any]:
    """The tensors and operations that fetches or feeds stand for."""
    found = []
    for item in tf.nest.flatten(structure):
        if isinstance(item, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
            found += tf.nest.flatten(item, expand_composites=True)
        elif item is not None:
            found.append(graph.as_graph_element(item))
    return found


class Run:
    """The operations that a call with these fetches and feeds executes."""

    def __init__(self, fetches: Iterable[Any], feeds: Iterable[Any]) -> None:
        self._fed = {tensor.name for tensor in feeds}
        self._ops: set[Any] = set()
        pending = [getattr(item, "op", item) for item in fetches if item.name not in self._fed]
        while pending:
            if (op := pending.pop()) not in self._ops:
                self._ops.add(op)
                pending += self._needs(op)
        self._free = dict.fromkeys(self._ops, True)

    def can_fetch(self, tensor: Any) -> bool:
        """Whether adding this fetch changes nothing, and gives the value that the run used."""
        if tensor.name in self._fed:
            return True
        pending, visited = [tensor.op], set()
        while pending:  # Without recursion: graphs are deep.
            op = pending[-1]
            if op not in self._free and not self._is_harmless(op):
                self._free[op] = False
            if op in self._free:
                pending.pop()
            elif op in visited:  # An input that is still open closes a loop.
                self._free[op] = all(self._free.get(need, False) for need in self._needs(op))
            else:
                visited.add(op)
                pending += [need for need in self._needs(op) if need not in visited]
        return self._free[tensor.op]

    def _needs(self, op: Any) -> list[Any]:
        inputs = [tensor.op for tensor in op.inputs if tensor.name not in self._fed]
        return inputs + list(op.control_inputs)

    def _is_harmless(self, op: Any) -> bool:
        if op.type in READS:  # A read of our own could come after the run's update.
            users = op.inputs[0].consumers()
            return not any(user in self._ops and user.type not in READS for user in users)
        if op.type in _HANDLES:
            return True
        # Updates of old-style variables have no state of their own, but take a reference.
        writes = any(argument.is_ref for argument in op.op_def.input_arg)
        return not (op.op_def.is_stateful or writes or op.type in _FEEDS)
