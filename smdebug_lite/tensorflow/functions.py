"""The step functions that stand in for Keras' own, for one model in one mode.

A compiled step returns only its logs. For more, Keras is asked to build its function a second
time, around a step that also returns what the taps caught. Steps that need none of it run Keras'
own function.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import keras

from smdebug_lite.capture.plan import Plan
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import effects, internals, values
from smdebug_lite.tensorflow.executions import (
    Execution,
    IteratorExecution,
    Keras2Execution,
    Piece,
    is_end_of_data,
)
from smdebug_lite.tensorflow.internals import unconverted
from smdebug_lite.tensorflow.patches import Patches
from smdebug_lite.tensorflow.rehearsal import Rehearsal
from smdebug_lite.tensorflow.taps import BATCH_LOSS, Caught, Taps, may_want

_PREFIX = "smdebug_lite|"
_RESULT = "smdebug_lite result"
_PREAMBLES = ("Graph execution error", "Detected at node", "Exception encountered", "in user code")

Optimizers = Callable[[], list[Any]]


class Tap(Protocol):
    """Attaches taps for the length of a `with` block: to layers, and with a batch to the rest."""

    def __call__(
        self, plan: Plan, batch: Any, layers: bool = True
    ) -> contextlib.AbstractContextManager[Taps]: ...


class StepFunctions:
    """On PyTorch, where a step runs as Python and taps need no other function."""

    def __init__(self, model: Any, verb: str, original: Any, tap: Tap, faults: Faults) -> None:
        self.model, self.verb, self.original = model, verb, original
        self.plain = original  # For steps that need nothing from inside.
        self.ready = True  # Else `prepare` must see a batch first.
        self.replicated = False
        self.several = (model.steps_per_execution or 1) > 1
        self._tap, self._faults = tap, faults

    @property
    def can_tap(self) -> bool:
        """Whether anything can be had from inside a step."""
        return True

    def execution(self, data: Any) -> Execution:
        """The batches that Keras has passed."""
        return Execution(data)

    def prepare(self, piece: Piece, plan: Plan, optimizers: Optimizers) -> None:
        """Get ready for whatever steps of this plan may ask for."""

    def rehearse(self, piece: Piece, plan: Plan) -> Caught:
        """What the plan wants and is taken before the step, not from it."""
        return {}

    def report_failure(self, plan: Plan) -> None:
        """Say if taps have failed. For after a step, which shows that the job is not to blame."""

    def should_tap(self, plan: Plan) -> bool:
        """Whether this step must run with taps, or may as well."""
        return not self.model.jit_compile or may_want(plan)

    def run_tapped(self, piece: Piece, plan: Plan) -> tuple[Any, Caught]:
        """Run one step. Returns what Keras' own function would, and what was caught."""

        def function(batches: list[Any]) -> tuple[Any, Caught]:
            with self._uncompiled(), self._tap(plan, batches[0]) as taps:
                result = self.original(batches)
            return result, taps.caught()

        return piece(function)

    def _uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        if self.model.jit_compile:
            return sys.modules["torch"].compiler.set_stance("force_eager")
        return contextlib.nullcontext()


class TensorFlowStepFunctions(StepFunctions):
    """Keras 3 and `tf_keras` on TensorFlow."""

    def __init__(self, model: Any, verb: str, original: Any, tap: Tap, faults: Faults) -> None:
        tf = self._tf = sys.modules["tensorflow"]
        super().__init__(model, verb, original, tap, faults)
        self._keras_2 = values.is_keras_2(model)
        self._eager = model.run_eagerly or tf.config.functions_run_eagerly()
        self.replicated = model.distribute_strategy.num_replicas_in_sync > 1
        self.ready = False
        self._counter: Any = None
        self._tapped: Any = None
        self._plan: Plan | None = None  # The one that `_tapped` serves.
        self._names: list[tuple[str, str]] = []
        self._rehearsal: Rehearsal | None = None
        self._draws = False
        self._failure: str | None = None
        self._failed_rehearsal: str | None = None
        if self._keras_2:
            self.execution(None)  # Raises now if it lacks a private name.
        if self.several and not (self._keras_2 or self.replicated or verb == "predict"):
            # Keras does not tell how many steps ran before the data ended.
            self._counter = tf.Variable(0, dtype=tf.int64, trainable=False)
            counting = self._build(self._counting(getattr(model, f"{verb}_step")))
            self.plain, self._counter = (counting, self._counter) if counting else (original, None)

    @property
    def can_tap(self) -> bool:
        return self._tapped is not None

    def execution(self, data: Any) -> Execution:
        if self._keras_2:
            return Keras2Execution(data, self.model, self.verb)
        if isinstance(data, list):
            return Execution(data)
        return IteratorExecution(data, self.model.steps_per_execution, self._counter)

    def prepare(self, piece: Piece, plan: Plan, optimizers: Optimizers) -> None:
        """Trace both functions on the first batch, whether it is due or not.

        A trace freezes the Python state that it sees, and its arithmetic depends on the shapes
        seen so far. Two functions agree to the bit only if they start from the same of both.
        """
        first, self.ready = not self.ready, True
        if (self._plan and plan.wishes == self._plan.wishes) or (self._tapped and self._eager):
            return
        self._plan = plan
        if self._failure or not (self._eager or may_want(plan)):
            return
        if self.replicated:
            return self._do_without("the model runs on several replicas")
        drew, self._tapped = self._draws, self._build_tapped()
        if self._tapped is None:
            return self._do_without(f"model.{self.verb}_function is not the one that Keras built")
        if self._eager:
            return
        try:
            self._rehearsal = None
            if not self._keras_2 and may_want(plan, (CollectionKeys.LAYERS,)):
                self._prepare_rehearsal(piece, plan, optimizers)
            piece(lambda data: self._trace(self._tapped, data))
            if self._draws and (first or drew):
                # Seeded `tf.random` operations count their calls per function, so two functions
                # would repeat each other's numbers. This one then runs every step.
                self.plain = self._run_tapped_for_nothing
            elif first:
                piece(lambda data: self._trace(self.plain, data))
        except Exception as error:
            self._tapped, self._failure = None, _in_a_line(error)

    def rehearse(self, piece: Piece, plan: Plan) -> Caught:
        rehearsal = self._rehearsal
        if rehearsal is None or not any(plan.member(*key) for key in rehearsal.names):
            return {}
        try:
            return rehearsal.run(piece(_first_batch))
        except Exception as error:
            self._failed_rehearsal = _in_a_line(error)
            return {}

    def report_failure(self, plan: Plan) -> None:
        if cause := self._failed_rehearsal:
            self._failed_rehearsal = None
            self._faults.report("steps without activations", f"Cannot take activations ({cause})")
        if self._failure and may_want(plan):
            self._faults.report(
                "steps without gradients and activations",
                f"The {self.verb} step fails when it also returns gradients and activations, so "
                f"it runs without them ({self._failure})",
            )

    def should_tap(self, plan: Plan) -> bool:
        if self._tapped is None or self._eager:
            return self._tapped is not None
        return any(name != BATCH_LOSS and plan.member(name, kind) for name, kind in self._names)

    def run_tapped(self, piece: Piece, plan: Plan) -> tuple[Any, Caught]:
        if self._eager:
            self._plan = plan
        try:
            return _unpack(piece(self._tapped))
        except Exception as error:
            if not self._may_be_ours(error):
                raise
            failure = _in_a_line(error)
        result = piece(self.original if self.plain == self._run_tapped_for_nothing else self.plain)
        self._tapped, self._failure = None, failure
        return result, {}

    def _run_tapped_for_nothing(self, data: Any) -> Any:
        return _unpack(self._tapped(data))[0] if self._tapped else self.original(data)

    def _may_be_ours(self, error: Exception) -> bool:
        """Whether to run the step again without taps. An error of the job's own then recurs."""
        errors = self._tf.errors
        if self._eager or is_end_of_data(error):
            return False
        if isinstance(error, errors.ResourceExhaustedError):
            return True
        # Tracing and XLA's compiler fail before anything has run. Keras 2 would lose the batch.
        compiled = self.model.jit_compile and not self._keras_2
        return compiled or not isinstance(error, errors.OpError)

    def _prepare_rehearsal(self, piece: Piece, plan: Plan, optimizers: Optimizers) -> None:
        piece(lambda data: self._trace(self.plain, data))  # Which builds the model, as it would.
        step = getattr(self.model, f"{self.verb}_step")
        if not hasattr(step, "python_function"):
            tap, jit_compile = partial(self._tap, plan, None), bool(self.model.jit_compile)
            rehearsal = Rehearsal(step, tap, optimizers(), jit_compile, piece(_first_batch))
            self._rehearsal = rehearsal if rehearsal.usable else None

    def _do_without(self, cause: str) -> None:
        if self._plan and may_want(self._plan):
            self._faults.notice(
                "no taps", f"Gradients, activations and batches are not saved, because {cause}."
            )

    def _counting(self, step: Any) -> Any:
        counter = self._counter

        def counting_step(data: Any) -> Any:
            counter.assign_add(1)
            return step(data)

        return step if counter is None else counting_step

    def _build_tapped(self) -> Any:
        tf = self._tf
        step = getattr(self.model, f"{self.verb}_step")
        # A `train_step` that is a tf.function itself must hold the taps, not lie behind them.
        body, tapping, pack = getattr(step, "python_function", step), self._tapping, self._pack

        def tapped_step(data: Any) -> Any:
            with tapping(data) as taps:
                result = body(data)
            return pack(result, taps)

        if body is step:
            return self._build(self._counting(tapped_step), single=self.verb == "predict")
        nested = tf.function(tapped_step, jit_compile=internals.jit_compile_of(step))
        return self._build(self._counting(nested), single=self.verb == "predict")

    @unconverted
    def _tapping(self, data: Any) -> Any:
        assert self._plan is not None
        return self._tap(self._plan, data, layers=self._rehearsal is None)

    @unconverted
    def _pack(self, result: Any, taps: Taps) -> dict[str, Any]:
        caught = taps.caught()
        if (graph := values.traced_graph()) is not None:
            self._names = list(dict.fromkeys([*self._names, *caught]))
            self._draws = self._draws or (
                not self.model.jit_compile and effects.has_seeded_draws(graph)
            )
        packed = {f"{_PREFIX}{kind}|{name}": value for (name, kind), value in caught.items()}
        is_logs = self.verb != "predict" and isinstance(result, dict)
        return {**result, **packed} if is_logs else {_RESULT: result, **packed}

    def _build(self, step: Any, single: bool = False) -> Any:
        """Keras' function around another step. None if the model's is not Keras' own."""
        model, name, method = self.model, f"{self.verb}_function", f"{self.verb}_step"
        kept = {key: vars(model)[key] for key in (name, "train_tf_function") if key in vars(model)}
        try:
            with Patches() as patches, self._one_step_at_a_time(single):
                patches.set(model, method, step)
                returned = getattr(model, f"make_{name}")(force=True)
                built = returned if self._keras_2 else getattr(model, name)
        except Exception as error:
            self._failure = _in_a_line(error)
            return None
        finally:
            for key, value in kept.items():
                setattr(model, key, value)
        if _origin(built) != _origin(self.original):
            return None

        def function(data: Any) -> Any:
            with Patches() as patches:  # Some functions look the step up only as they are traced.
                patches.set(model, method, step)
                return built(data)

        return function

    @contextlib.contextmanager
    def _one_step_at_a_time(self, single: bool) -> Iterator[None]:
        """Keras 2's loop for `predict` concatenates all outputs, which ours would not survive."""
        bound = None
        if single and self._keras_2 and self.several:
            bound = internals.keras_2_steps_per_execution(self.model)
            before = bound.numpy()
            bound.assign(1)
        try:
            yield
        finally:
            if bound is not None:
                bound.assign(before)

    def _trace(self, function: Any, data: Any) -> None:
        """Have a function traced for this data, without running it."""
        if isinstance(data, self._tf.data.Iterator) and not self._keras_2:
            function = _without_python_branches(function)

        def call(argument: Any) -> None:
            function(argument)

        self._tf.function(call, autograph=False).get_concrete_function(data)


def _without_python_branches(function: Any) -> Any:
    """Keras 3 ends a call on an iterator with an `if` on a tensor. The trace is done by then."""

    def call(iterator: Any) -> None:
        refusal = sys.modules["tensorflow"].errors.OperatorNotAllowedInGraphError
        with contextlib.suppress(refusal):
            function(iterator)

    return call


def for_model(model: Any, verb: str, original: Any, tap: Tap, faults: Faults) -> StepFunctions:
    """The kind that fits the model's backend."""
    on_tensorflow = values.is_keras_2(model) or keras.backend.backend() == "tensorflow"
    kind = TensorFlowStepFunctions if on_tensorflow else StepFunctions
    return kind(model, verb, original, tap, faults)


def _in_a_line(error: Exception) -> str:
    """TensorFlow's messages hold whole tracebacks, which are indented, before the cause."""
    lines = [line for line in str(error).splitlines() if line[:1].strip()]
    causes = [line for line in lines if not line.startswith(_PREAMBLES)] or [""]
    return f"{type(error).__name__}: {causes[0]:.300}"


def _first_batch(data: Any) -> Any:
    return next(iter(data))


def _origin(function: Any) -> tuple[type, str | None]:
    return type(function), getattr(function, "__qualname__", None)


def _unpack(packed: dict[str, Any]) -> tuple[Any, Caught]:
    result, caught = {}, {}
    for key, value in packed.items():
        if isinstance(key, str) and key.startswith(_PREFIX):
            _, collection, name = key.split("|", 2)
            caught[name, collection] = value
        else:
            result[key] = value
    return result.get(_RESULT, result), caught
