"""Which watcher a model needs. A framework that the script has not imported is never imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from smdebug_lite.core.values import closest
from smdebug_lite.exceptions import SMDebugTypeError

_OWN_OPTIONS = ("out_dir", "stop_on", "on_finding", "on_vitals")


def is_keras_model(model: object) -> bool:
    """Of Keras 3 or Keras 2. On the torch backend, it is a torch module as well."""
    return _is_instance(model, "keras", "Model") or _is_instance(model, "tf_keras", "Model")


def models_in(given: object) -> list[Any]:
    """`watch`'s first argument as a list: one Keras model, or PyTorch models."""
    models = list(given) if isinstance(given, list | tuple) else [given]
    if len(models) == 1 and is_keras_model(models[0]):
        return models
    wrong = [m for m in models if is_keras_model(m) or not _is_instance(m, "torch.nn", "Module")]
    if wrong or not models:
        what = wrong[0] if wrong else given
        name = f"the class {what.__name__}" if isinstance(what, type) else f"{what!r:.80}"
        raise SMDebugTypeError(
            "watch takes a torch.nn.Module, a list of them, or one keras.Model, as in "
            f"watch(model, 'runs/a'). It got {name}."
        )
    return models


def watcher_class(model: object) -> Any:
    """The hook that records this model."""
    if is_keras_model(model):
        from smdebug_lite.tensorflow.watching import KerasWatcher

        return KerasWatcher
    from smdebug_lite.pytorch.watching import Watcher

    return Watcher


def attach(hook: Any, model: Any) -> None:
    """Have a watcher record a model."""
    if is_keras_model(model):
        hook.watch_model(model)
    else:
        hook.register_module(model)


def parts_of(model: Any) -> list[Any]:
    """The model and, for PyTorch, the modules within it."""
    return [model] if is_keras_model(model) else list(model.modules())


def own_model(model: Any) -> Any:
    """The model without the wrappers of torch.compile and DDP, which may be freed before it."""
    if is_keras_model(model):
        return model
    from smdebug_lite.pytorch.compiled import replica

    return replica(model)


def check_option_names(kind: type, names: Iterable[str]) -> None:
    """Raise, with the closest names, for one that this watcher does not take."""
    known = {
        parameter.name
        for base in kind.__mro__
        if base.__module__.startswith("smdebug_lite.") and "__init__" in vars(base)
        for parameter in inspect.signature(vars(base)["__init__"]).parameters.values()
        if parameter.default is not parameter.empty
    }
    known = known.union(_OWN_OPTIONS) - {"listener"}
    for name in names:
        if name not in known:
            hint = closest(name, known) or f" It takes: {', '.join(sorted(known))}."
            raise SMDebugTypeError(f"watch has no option {name!r}.{hint}")


def _is_instance(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))
