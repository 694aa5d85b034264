"""The hook for monitored sessions of `tf.compat.v1`, and which tensors a run can also return.

An extra fetch must need no other feed, take no batch from an iterator, draw no random number and
apply no update. So it is either computed by the run anyway, or follows from what is by operations
that have no state.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.session import Adapter
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.faults import guarded, guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patches import Patches
from smdebug_lite.core.records import Keep
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.base import Saver, TensorFlowHook
from smdebug_lite.tensorflow.names import weight_collection
from smdebug_lite.tensorflow.profiling import SessionTracer
from smdebug_lite.tensorflow.tracing import READS

_HANDLES = ("VarHandleOp", "VariableV2")
_FEEDS = ("Placeholder", "PlaceholderV2")

v1 = tf.compat.v1

_MAX_SELECTIONS = 64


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


class _Wanted(NamedTuple):
    """What a plan wants of a graph."""

    variables: dict[Keep, Any]
    tensors: dict[Keep, Any]


class SessionHook(TensorFlowHook, tf.compat.v1.train.SessionRunHook):
    """Records a monitored session. Each `run` is a step; the script sets the mode.

    docs/saving.md explains the arguments, and docs/tensorflow.md the tensors' names.
    """

    _graph: Any
    _fetched: dict[Keep, Any]

    def wrap_optimizer(self, optimizer: Any) -> Any:
        """Record this optimizer's variables and the gradients that it applies, and return it."""
        if not hasattr(optimizer, "apply_gradients"):
            raise SMDebugTypeError(f"wrap_optimizer takes an optimizer, not {optimizer!r:.80}.")
        original = optimizer.apply_gradients

        def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            self.set_gradients(gradients_and_variables=pairs)
            operation = original(pairs, *args, **kwargs)
            listed = optimizer.variables
            self.set_optimizer_variables(listed() if callable(listed) else listed)
            return operation

        if self._session.is_active() and not self._patches.has(optimizer, "apply_gradients"):
            self._patches.set(optimizer, "apply_gradients", apply_gradients)
        return optimizer

    @guarded_for_user
    def set_gradients(
        self, gradients: Iterable[Any] | None = None, gradients_and_variables: Any = None
    ) -> None:
        """Name the graph's gradients, where no wrapped optimizer applies them."""
        pairs = gradients_and_variables or ()
        for gradient in (*values.leaves(gradients), *(pair[0] for pair in pairs)):
            if gradient is not None:
                self._add_member(Keys.GRADIENTS, gradient)

    @guarded_for_user
    def set_optimizer_variables(self, optimizer_variables: Iterable[Any]) -> None:
        """Name an optimizer's variables, where it is not wrapped."""
        for variable in optimizer_variables:
            self._add_member(Keys.OPTIMIZER_VARIABLES, variable)

    @guarded
    def begin(self) -> None:
        """The graph is complete."""
        self._graph = v1.get_default_graph()
        self._forget_selections()

    @guarded
    def before_run(self, run_context: Any) -> Any:
        """Begin a step, and ask for its tensors if it is due."""
        if self._session.recorder is None and self._session.profiler is None:
            return None
        self._fetched = {}
        if self._session.begin_step() and (step := self._session.current):
            with self._saver.contained("the graph's tensors"):
                self._fetched = self._read_and_choose(step.plan, run_context)
        if self._fetched or self._tracer.options:
            fetches = list(self._fetched.values())
            return v1.train.SessionRunArgs(fetches, options=self._tracer.options)
        return None

    @guarded
    def after_run(self, run_context: Any, run_values: Any) -> None:
        """Save what was fetched."""
        if self._fetched and (step := self._session.current):
            for keep, value in zip(self._fetched, run_values.results, strict=True):
                self._saver.hand_over(step, keep, value)
        if self._session.profiler:
            self._tracer.add(run_values.run_metadata)
            self._session.profiler.end_step()
        self._faults.raise_if_strict()

    @guarded
    def end(self, session: Any) -> None:
        """The session ends. The hook stays open for another."""
        if self._session.profiler:
            self._session.profiler.rest()

    def _attach(self, watching: Any) -> Adapter:
        self._patches, self._saver = Patches(), Saver(self._session)
        self._graph = None
        self._members: list[tuple[str, Any]] = []
        self._fetched = {}
        self._forget_selections()
        self._tracer = SessionTracer()
        if self._session.profiler:
            self._session.profiler.attach("tensorflow", self._tracer)
        return _SessionAdapter(self)

    def _forget_selections(self) -> None:
        # Both by the plan's identity. The entries hold their plan, so that stays unique.
        self._wanted: dict[tuple[int, bool], tuple[Plan, _Wanted]] = {}
        self._choices: dict[Any, tuple[dict[Keep, Any], dict[Keep, Any]]] = {}

    def _add_member(self, collection: str, item: Any) -> None:
        if not (values.is_variable(item) or values.is_symbolic(getattr(item, "values", item))):
            raise SMDebugTypeError(f"Expected a tensor of a tf.compat.v1 graph, not {item!r:.80}.")
        self._members.append((collection, item))
        self._forget_selections()

    def _read_and_choose(self, plan: Plan, run_context: Any) -> dict[Keep, Any]:
        """Save the variables, and return the other tensors that this run can give."""
        session, arguments = run_context.session, run_context.original_args
        if session.graph is not self._graph or len(self._choices) > _MAX_SELECTIONS:
            self._graph = session.graph
            self._forget_selections()
        key = id(plan), self._session.mode in (ModeKeys.EVAL, ModeKeys.PREDICT)
        if key not in self._wanted:
            self._wanted[key] = plan, self._select(plan, trains=not key[1])
        wanted = self._wanted[key][1]
        # In a run of their own: fetched beside the update, they could be old, new or a mix.
        self._save_now(session, wanted.variables, None)
        fetches = elements(self._graph, arguments.fetches)
        feeds = elements(self._graph, list(arguments.feed_dict or ()))
        call = key, *(tuple(item.name for item in items) for items in (fetches, feeds))
        if call not in self._choices:
            during = _within(Run(fetches, feeds), wanted.tensors)
            rest = {keep: item for keep, item in wanted.tensors.items() if keep not in during}
            self._choices[call] = _within(Run((), feeds), rest), during
        before, during = self._choices[call]
        with self._saver.contained("the tensors that this run does not compute"):
            self._save_now(session, before, arguments.feed_dict)
        return during

    def _save_now(self, session: Any, items: dict[Keep, Any], feed_dict: Any) -> None:
        if items and (step := self._session.current):
            read = session.run(list(items.values()), feed_dict)
            for keep, value in zip(items, read, strict=True):
                self._saver.hand_over(step, keep, value)

    def _select(self, plan: Plan, trains: bool) -> _Wanted:
        graph = self._graph
        variables = graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        variables += graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)
        items = {t.name: t for op in graph.get_operations() for t in op.outputs}
        items.update({variable.name: variable for variable in variables})
        kinds = {t.name: Keys.LOSSES for t in graph.get_collection(v1.GraphKeys.LOSSES)}
        for variable in graph.get_collection(v1.GraphKeys.TRAINABLE_VARIABLES):
            kinds[variable.name] = weight_collection(variable.name)
        for collection, item in self._members:
            if item.graph is graph:
                items[item.name], kinds[item.name] = item, collection
                if not trains:
                    del items[item.name]
        self._check_gradients(plan, kinds.values())
        wanted = _Wanted({}, {})
        for name, item in items.items():
            keep = plan.member(name, kinds[name]) if name in kinds else plan[name]
            if keep and values.is_variable(item):
                wanted.variables[keep] = item
            elif keep and _is_storable(graph, dense := values.plain(item)):
                wanted.tensors[keep] = dense
        return wanted

    def _check_gradients(self, plan: Plan, kinds: Iterable[str]) -> None:
        unnamed = any(w.name == Keys.GRADIENTS and not w.tensor_names for w in plan.wishes)
        if unnamed and Keys.GRADIENTS not in kinds:
            self._faults.notice(
                "no gradients",
                "No gradients are known. Build the graph with hook.wrap_optimizer(optimizer), or "
                "pass them to hook.set_gradients.",
            )


class _SessionAdapter(Adapter):
    no_step_advice = "Pass hooks=[hook] to a MonitoredSession."

    def __init__(self, hook: SessionHook) -> None:
        self._hook = hook

    def take_in_changes(self) -> None:
        for collection in self._hook.get_collections().values():
            for variable in getattr(collection, "variables", ()):
                collection.add_tensor_name(variable.name)

    def detach(self) -> None:
        hook = self._hook
        hook._patches.remove()
        hook._graph, hook._members, hook._fetched = None, [], {}
        hook._forget_selections()


def _is_storable(graph: Any, item: Any) -> bool:
    return item is not None and all(map(graph.is_fetchable, _parts(item)))


def _within(run: Run, items: dict[Keep, Any]) -> dict[Keep, Any]:
    return {keep: item for keep, item in items.items() if all(map(run.can_fetch, _parts(item)))}


def _parts(item: Any) -> list[Any]:
    return list(item) if isinstance(item, values.Entries) else [item]


EstimatorHook = SessionHook
