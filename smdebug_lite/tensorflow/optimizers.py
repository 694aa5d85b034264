"""Finding a model's optimizers, and naming their state as smdebug does: `Adam/out/kernel/m:0`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from smdebug_lite.tensorflow import internals, values
from smdebug_lite.tensorflow.names import Catalog, own_path, unique

_SETTINGS = ("beta_1", "beta_2", "momentum", "rho", "weight_decay")
_ADAM_SLOTS = {"momentum": "m", "velocity": "v", "velocity_hat": "vhat"}


def find(model: Any, wrapped: Iterable[Any]) -> list[Any]:
    """Those that the model, if any, has as attributes, and the wrapped; each once, outermost."""
    held = () if model is None else _attributes(model)
    found = {id(item): item for item in (*held, *wrapped) if values.is_optimizer(item)}
    inside = {id(inner(item)) for item in found.values() if inner(item) is not item}
    return [item for key, item in found.items() if key not in inside]


def inner(optimizer: Any) -> Any:
    """The optimizer that a `LossScaleOptimizer` wraps, or else this one."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def labels(optimizers: Iterable[Any]) -> list[str]:
    """What each optimizer's names begin with."""
    taken: set[str] = set()
    return [unique(type(inner(optimizer)).__name__, taken) for optimizer in optimizers]


def learning_rate(optimizer: Any) -> Any:
    """The rate of the coming update, also under a schedule."""
    core = inner(optimizer)
    if values.is_a(core, "OptimizerV2"):
        rate, step = internals.legacy_rate_and_step(core)
    elif values.is_a(core, "_BaseOptimizer"):
        rate, step = internals.keras_2_learning_rate(core), optimizer.iterations
    else:
        return core.learning_rate
    if not callable(rate):
        return math.nan if rate is None else rate
    return rate(step) if hasattr(rate, "get_config") else rate()


def state(optimizer: Any, label: str, catalog: Catalog) -> Iterator[tuple[str, Any]]:
    """The optimizer's variables and settings, by name, apart from its learning rate."""
    core = inner(optimizer)
    for setting in _SETTINGS:
        value = getattr(core, setting, None)
        if isinstance(value, Real):
            yield f"{label}/{setting}:0", np.float32(float(value))
    renamed = _ADAM_SLOTS if "adam" in label.lower() else {}
    owners = _Owners(catalog)
    taken: set[str] = set()
    listed = optimizer.variables
    for variable in listed() if callable(listed) else listed:
        path = own_path(variable)
        name = path.rpartition("/")[2]
        if name.endswith("learning_rate") or (name == "iteration" and optimizer is not core):
            continue
        if slot := owners.slot(path):
            name = f"{slot[0]}/{renamed.get(slot[1], slot[1])}"
        yield f"{label}/{unique('iter' if name == 'iteration' else name, taken)}:0", variable
    if optimizer is not core:
        yield f"{label}/iter:0", core.iterations


def _attributes(model: Any) -> Iterator[Any]:
    for name, value in vars(model).items():
        if name.startswith("_self_"):  # TensorFlow's tracking lists every attribute again.
            continue
        if isinstance(value, dict):
            yield from value.values()
        else:
            yield from value if isinstance(value, list | tuple) else (value,)


class _Owners:
    """Tells from a slot's name which weight it belongs to. Equal names go by their order."""

    def __init__(self, catalog: Catalog) -> None:
        self._paths: dict[str, list[str]] = {}
        self._seen: dict[str, int] = {}
        for weight in catalog.weights:
            if weight.variable.trainable:
                key = own_path(weight.variable).replace("/", "_")
                self._paths.setdefault(key, []).append(weight.path)

    def slot(self, path: str) -> tuple[str, str] | None:
        """The weight's path and the slot's name; None for a variable that is no slot."""
        name = path.partition("/")[2] or path
        words = name.replace("/", "_").split("_")
        first, _, rest = name.partition("/")
        # Keras 3 and the oldest optimizers put the slot's name last, Keras 2 puts it first.
        splits = [("_".join(words[:n]), "_".join(words[n:])) for n in range(len(words) - 1, 0, -1)]
        for owner, slot in ((rest.replace("/", "_"), first), *splits):
            if paths := self._paths.get(owner):
                number = self._seen[name] = self._seen.get(name, -1) + 1
                return paths[number % len(paths)], slot.removeprefix("0_")
        return None
