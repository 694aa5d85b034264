"""Following a loop of the user's own, eager or inside a `tf.function`.

The same code serves both. While a function is traced, it works from all that any step may want, and
what it saves becomes an operation that hands the values over on steps that are due.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from smdebug_lite.capture.plan import Plan
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.tensorflow import in_graph, values
from smdebug_lite.tensorflow.collection import Collection
from smdebug_lite.tensorflow.fit import FitHook
from smdebug_lite.tensorflow.internals import unconverted
from smdebug_lite.tensorflow.patches import Patches
from smdebug_lite.tensorflow.tape import WrappedTape
from smdebug_lite.tensorflow.taps import Caught, Taps


@dataclass
class _Pass:
    """What a step's Python has done so far, in one graph or eagerly."""

    graph: Any = None
    plan: Plan | None = None
    due: Any = None  # In a graph: the tensor that says whether the running step saves anything.
    open_tapes: int = 0
    losses: int = 0
    scaled: dict[int, tuple[Any, Any, Any]] = field(default_factory=dict)


class LoopHook(FitHook):
    """Steps begin where a wrapped tape is entered, or in `profiler`."""

    @unconverted
    def wrap_tape(self, tape: Any) -> Any:
        """Use as `with hook.wrap_tape(tf.GradientTape()) as tape`. That begins a training step.

        `tape.gradient` then saves the loss, the gradients and the weights.
        """
        if type(tape) is WrappedTape:
            return tape
        if isinstance(tape, type) or not hasattr(tape, "gradient"):
            raise SMDebugTypeError(f"wrap_tape takes a tf.GradientTape(), not {tape!r:.80}.")
        if not self._is_recording() and self._profiler is None:
            return tape
        return WrappedTape(tape, self._on_tape_enter, self._on_tape_exit, self._on_gradient)

    @contextlib.contextmanager
    def profiler(self, mode: ModeKeys = ModeKeys.TRAIN) -> Iterator[None]:
        """Make the `with` block one step of this mode, whatever tapes it holds, if any."""
        self.profiling_start_batch(mode)
        try:
            yield
        finally:
            self.profiling_end_batch(mode)

    def profiling_start_batch(self, mode: ModeKeys = ModeKeys.TRAIN) -> None:
        """Begin a step, which lasts until `profiling_end_batch`."""
        self.mode = as_mode(mode)
        if self._recorder or self._profiler:
            self._end_taps()
            self._prepare_loop()
            self._begin_tentative_step(False)
            self._marked = True
            self._begin_pass(self._current.plan if self._current else None)

    def profiling_end_batch(self, mode: ModeKeys = ModeKeys.TRAIN) -> None:
        """End the step. It gets the registered models' weights, unless a tape gave it those."""
        if self._marked:
            self._marked = False
            self._end_taps()
            if self._current:
                self._save_variables(self._current)
            self._finish_step()
            self._faults.raise_if_strict()

    def profiling_end(self) -> None:
        """No step will follow for now. `close` ends the run."""
        self.profiling_end_batch()
        if self._profiler:
            self._profiler.rest()

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._marked = False
        self._eager = _Pass()
        self._traced = _Pass(graph=object())
        self._optimizer_patches = Patches()
        self._watched_optimizers = 0
        super()._start(resume, max_buffer_bytes)

    def _detach(self) -> None:
        try:
            self._end_taps()
        finally:
            self._optimizer_patches.remove()
            self._marked, self._eager, self._traced = False, _Pass(), _Pass(graph=object())
            super()._detach()

    def _pass(self) -> _Pass:
        graph = values.traced_graph()
        if graph is None:
            return self._eager
        if self._traced.graph is not graph:
            self._traced = _Pass(graph)
        return self._traced

    def _prepare_loop(self) -> None:
        if self._fitted is not None:  # An exception has ended `fit`.
            self._end_loop()
        if self._requests != Collection.requests:
            self._prepare_collections()
        while self._watched_optimizers < len(self._wrapped):
            self._watch_optimizer(self._wrapped[self._watched_optimizers])
            self._watched_optimizers += 1

    def _begin_pass(self, plan: Plan | None) -> None:
        now = self._pass()
        now.plan, now.losses = plan, 0
        now.scaled.clear()
        if plan is not None and self._registered:
            taps = self._new_taps(plan)
            for model in self._registered:
                taps.watch_layers(model, predictions=False)

    def _end_taps(self) -> None:
        taps, self._taps = self._taps, None
        if taps is not None:
            taps.remove()
            if taps.has_strangers(self._catalog()):
                self._names = None  # The step has built layers.
            with self._contained("the layers' tensors"):
                self._save_all(taps.caught())

    def _on_tape_enter(self) -> None:
        if self._in_call:  # In a `train_step`, where `fit` counts the steps.
            return
        now = self._pass()
        now.open_tapes += 1
        if now.open_tapes > 1 or (self._marked and now.graph is None):
            return
        self._prepare_loop()
        if now.graph is None:
            self._begin_tape_step()
            self._begin_pass(self._current.plan if self._current else None)
        elif in_graph.can_call_back(self._faults):
            if self._taps is not None:  # Those of the eager step that has caused this trace.
                self._taps.remove()
            now.due = in_graph.ask(self._begin_tape_step)
            self._begin_pass(self._planner.plan_for_any_step(ModeKeys.TRAIN))

    def _begin_tape_step(self) -> bool:
        if not self._marked and (self._recorder or self._profiler):
            self.mode = ModeKeys.TRAIN
            self._begin_tentative_step(False)
        return self._current is not None

    def _on_tape_exit(self, start_us: int) -> None:
        if self._in_call:
            return
        now = self._pass()
        now.open_tapes -= 1
        if now.open_tapes == 0:
            if self._taps is not None and not (self._marked and now.graph is None):
                self._end_taps()
            self._add_span(now, "Forward", "GradientTape", start_us)

    def _on_gradient(self, target: Any, sources: Any, gradients: Any, start_us: int) -> None:
        if self._in_call:
            if self._taps is not None:
                self._taps.offer_gradients(*_pairs(sources, gradients))
            return
        now = self._pass()
        self._add_span(now, "Backward", "GradientTape", start_us)
        if now.plan is None:
            return
        with self._contained("the gradients"):
            found, variables = _pairs(sources, gradients)
            if variables:  # Else it is a gradient penalty's, or a saliency map's.
                _, loss, scale = now.scaled.get(id(target), (target, target, 1.0))
                name = f"loss_{now.losses}" if now.losses else "loss"
                now.losses += 1
                self._save_gradients(now.plan, found, variables, scale, (name, loss))
        self._faults.raise_if_strict()

    def _save_gradients(
        self, plan: Plan, gradients: Any, variables: Any, scale: Any, loss: tuple[str, Any] | None
    ) -> None:
        if not all(map(self._catalog().knows, variables)):
            self._strays.update({id(variable): variable for variable in variables})
            self._names = None
        taps = Taps(plan, self._catalog, self._faults)
        taps.note_gradients(gradients, variables, scale)
        if loss:
            taps.note(Keys.LOSSES, *loss)
        self._save_all(taps.caught() | self._weights_in(plan))

    def _watch_optimizer(self, optimizer: Any) -> None:
        """For as long as the hook is open. Outside of a loop's step these only pass calls on."""
        keras_3 = isinstance(optimizer, keras.Optimizer)
        update = getattr(optimizer, "apply" if keras_3 else "apply_gradients")

        @unconverted
        def apply(grads: Any, trainable_variables: Any = None) -> Any:
            with self._updating(optimizer, grads, trainable_variables):
                return update(grads, trainable_variables)

        @unconverted
        def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            with self._updating(optimizer, [p[0] for p in pairs], [p[1] for p in pairs]):
                return update(pairs, *args, **kwargs)

        patches = self._optimizer_patches
        if keras_3:
            patches.set(optimizer, "apply", apply)
        else:
            patches.set(optimizer, "apply_gradients", apply_gradients)
        method = "scale_loss" if keras_3 else "get_scaled_loss"
        if scale := getattr(optimizer, method, None):

            @unconverted
            def scale_loss(loss: Any) -> Any:
                scaled = scale(loss)
                if not self._in_call and (now := self._pass()).plan and scaled is not loss:
                    now.scaled[id(scaled)] = scaled, loss, scale(keras.ops.ones(()))
                return scaled

            patches.set(optimizer, method, scale_loss)

    @contextlib.contextmanager
    def _updating(self, optimizer: Any, gradients: Any, variables: Any) -> Iterator[None]:
        now, start_us = self._pass(), now_us()
        plan = None if self._in_call else now.plan
        if plan is not None:
            with self._contained("the optimizer's gradients"):
                if not now.losses and variables is not None:  # No wrapped tape has shown them.
                    keras_3 = isinstance(optimizer, keras.Optimizer)
                    scale = optimizer.scale_loss(1.0) if keras_3 else 1.0
                    self._save_gradients(plan, gradients, variables, scale, None)
                self._save_all(self._optimizer_state_in(plan, rates=True, only=optimizer))
        yield
        if not self._in_call:
            self._add_span(now, "Optimizer", type(optimizer).__name__, start_us)
        if plan is not None:
            with self._contained("the optimizer's variables"):
                self._save_all(self._optimizer_state_in(plan, rates=False, only=optimizer))

    def _save_all(self, caught: Caught) -> None:
        now = self._pass()
        if now.graph is None:
            super()._save_all(caught)
        elif caught:
            keys, save = list(caught), super()._save_all

            def listen(arrays: list[Any]) -> None:
                with self._contained("a tf.function's tensors"):
                    save(dict(zip(keys, arrays, strict=True)))

            in_graph.tell(listen, list(caught.values()), now.due)

    def _add_span(self, now: _Pass, phase: str, name: str, start_us: int) -> None:
        if self._profiler and self._profiler.enabled and now.graph is None:
            self._profiler.add_span(phase, name, start_us, now_us())


def _pairs(sources: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """The gradients of those sources that are variables, and those variables."""
    flat = zip(keras.tree.flatten(gradients), keras.tree.flatten(sources), strict=True)
    pairs = [pair for pair in flat if values.is_variable(pair[1])]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
