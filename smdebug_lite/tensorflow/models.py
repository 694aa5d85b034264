"""The side of the Keras hook that knows the job's models, optimizers and variables."""

from __future__ import annotations

import re
from typing import Any

from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.tensorflow import optimizers, replicas, values
from smdebug_lite.tensorflow.base import TensorFlowHook
from smdebug_lite.tensorflow.collection import Collection
from smdebug_lite.tensorflow.internals import unconverted
from smdebug_lite.tensorflow.names import Catalog, Weight
from smdebug_lite.tensorflow.taps import Caught, Taps, may_want

_NO_TRAINING = (ModeKeys.EVAL, ModeKeys.PREDICT)
_NOTHING = Plan(())
_WEIGHTS = (Keys.WEIGHTS, Keys.BIASES)


class ModelHook(TensorFlowHook):
    """Names and reads what lasts from step to step."""

    @unconverted
    @guarded_for_user
    def register_model(self, model: Any) -> None:
        """In a loop of your own, save this model's layers and name its variables after them.

        Register each of several models. `fit`, `evaluate` and `predict` need no such call.
        """
        if not values.is_a(model, "Layer"):
            raise SMDebugTypeError(f"register_model takes a Keras model, not {model!r:.80}.")
        if not any(model is known for known in self._registered):
            self._registered.append(model)
            self._forget_names()

    @unconverted
    def wrap_optimizer(self, optimizer: Any) -> Any:
        """Record this optimizer too, and return it. `fit` finds those that the model holds."""
        if not values.is_optimizer(optimizer):
            raise SMDebugTypeError(
                f"wrap_optimizer takes a Keras optimizer, not {optimizer!r:.80}. "
                "For one of tf.compat.v1, use SessionHook."
            )
        if not any(optimizer is known for known in self._wrapped):
            self._wrapped.append(optimizer)
        return optimizer

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._registered: list[Any] = []
        self._wrapped: list[Any] = []
        self._strays: dict[int, Any] = {}  # Variables that may belong to no model.
        self._fitted: Any = None  # The model whose own loop is running.
        self._open_taps: dict[replicas.Replica | None, Taps] = {}
        self._forget_names()
        super()._start(resume, max_buffer_bytes)

    def _forget_names(self) -> None:
        self._names: Catalog | None = None
        self._requests = -1

    def _models(self) -> list[Any]:
        return self._registered if self._fitted is None else [self._fitted]

    def _catalog(self) -> Catalog:
        if self._names is None:
            self._names = Catalog(self._models(), self._strays.values(), self._faults)
        return self._names

    def _optimizers(self) -> list[Any]:
        return optimizers.find(self._fitted, self._wrapped)

    def _weight_name(self, weight: Weight) -> str:
        return weight.name_in_loop if self._fitted is None else weight.name_in_fit

    def _prepare_collections(self) -> None:
        """Turn `add` and `add_keras_layer` requests into names, as far as they are known."""
        self._requests = Collection.requests
        for collection in self.get_collections().values():
            for variable in getattr(collection, "variables", ()):
                self._strays[id(variable)] = variable
                collection.add_tensor_name(self._weight_name(self._catalog().weight(variable)))
            for layer, inputs, outputs in getattr(collection, "layers", ()):
                if label := self._catalog().layer_name(layer):
                    sides = ["inputs"] * bool(inputs) + ["outputs"] * bool(outputs)
                    collection.include([rf"^{re.escape(label)}/{s}(_\d+)?$" for s in sides])
                else:
                    message = f"Layer {layer.name!r} in collection {collection.name!r} is not saved"
                    self._faults.notice(message, f"{message}: it is no part of the model.")
        if self._counter.at is None:
            self._check_before_first_step()

    def _new_taps(self, plan: Plan) -> Taps:
        taps = self._open_taps[replicas.current()] = Taps(plan, self._catalog, self._faults)
        return taps

    def _taps(self) -> Taps | None:
        """Those of the step whose Python is running."""
        return self._open_taps.get(replicas.current()) if self._open_taps else None

    def _remove_taps(self) -> Taps | None:
        taps = self._open_taps.pop(replicas.current(), None) if self._open_taps else None
        if taps is not None:
            taps.remove()
        return taps

    def _plan_for_any_step(self, mode: ModeKeys) -> Plan:
        """All that this worker may be asked to save."""
        return self._planner.plan_for_any_step(mode) if self._saves_tensors() else _NOTHING

    def _weights_in(self, plan: Plan) -> Caught:
        """The variables that the plan wants."""
        if not plan.memo(_WEIGHTS, lambda: may_want(plan, _WEIGHTS)):
            return {}
        named = {(self._weight_name(w), w.collection): w.variable for w in self._catalog().weights}
        return {key: variable for key, variable in named.items() if plan.member(*key)}

    def _optimizer_state_in(self, plan: Plan, rates: bool, only: Any = None) -> Caught:
        """The learning rates, or else the other state, that the plan wants."""
        kind = Keys.OPTIMIZER_VARIABLES
        if self.mode in _NO_TRAINING or not plan.memo(kind, lambda: may_want(plan, (kind,))):
            return {}
        found = self._optimizers()
        named: dict[str, Any] = {}
        for optimizer, label in zip(found, optimizers.labels(found), strict=True):
            if only is not None and only is not optimizer:
                continue
            if not rates:
                named.update(optimizers.state(optimizer, label, self._catalog()))
            elif plan.member(name := f"{label}/learning_rate:0", kind):
                named[name] = optimizers.learning_rate(optimizer)
        return {(name, kind): value for name, value in named.items() if plan.member(name, kind)}

    def _save_all(self, caught: Caught) -> None:
        for (name, collection), value in caught.items():
            self._save(name, collection, value)

    def _save_rates(self, step: OpenStep) -> None:
        """Before the update, after which a schedule gives the next one's rate."""
        with self._contained("the learning rate"):
            self._save_all(self._optimizer_state_in(step.plan, rates=True))

    def _save_variables(self, step: OpenStep) -> None:
        with self._contained("the model's variables"):
            self._save_all(self._weights_in(step.plan))
            self._save_all(self._optimizer_state_in(step.plan, rates=False))

    def _detach(self) -> None:
        while self._open_taps:
            self._open_taps.popitem()[1].remove()
        self._fitted = self._names = None
        self._registered, self._wrapped, self._strays = [], [], {}
