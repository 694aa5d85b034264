"""What a traced function does besides returning values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from smdebug_lite.tensorflow import values

READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_WITHOUT_TRACE = ("Assert", "CheckNumerics", "LookupTableFindV2", "LookupTableSizeV2")
_CALLS = ("Case", "If", "StatefulPartitionedCall", "While")
_UNDOABLE = frozenset((*READS, *_WRITES, *_WITHOUT_TRACE, *_CALLS))


def has_seeded_draws(graph: Any) -> bool:
    """Whether it holds a seeded `tf.random` operation, whose state belongs to this function."""
    return any(
        "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
        for node in _nodes(graph)
    )


def changes_only_variables(graph: Any, draws: bool = False) -> bool:
    """Whether putting its variables back undoes all that it did, apart from `draws` of its own."""
    kinds = {node.op for node in _nodes(graph) if not (draws and "seed2" in node.attr)} - _UNDOABLE
    if any(graph.op_def_for_type(kind).is_stateful for kind in kinds):
        return False
    known = {id(variable.handle) for variable in _variables(graph)}
    return all(id(handle) in known for handle in _written_handles(graph))


def written_variables(graph: Any) -> list[Any]:
    """The variables that it may write."""
    written = set(map(id, _written_handles(graph)))
    return [variable for variable in _variables(graph) if id(variable.handle) in written]


def _variables(graph: Any) -> list[Any]:
    return list(
        {id(c): c for variable in graph.variables for c in values.copies(variable)}.values()
    )


def _written_handles(graph: Any) -> Iterator[Any]:
    for outside, inside in graph.captures:
        harmless = (*READS, *_WITHOUT_TRACE)
        if inside.dtype.name == "resource" and any(
            user.type not in harmless for user in inside.consumers()
        ):
            yield outside


def _nodes(graph: Any) -> Iterator[Any]:
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def
