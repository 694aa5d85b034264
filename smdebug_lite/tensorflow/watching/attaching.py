"""Joining calls of `fit` and `evaluate` that were given no callback.

The methods are wrapped on Keras' `Model` class, for as long as anyone listens. Nothing is put on a
model, so it saves, copies and pickles as ever.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from smdebug_lite.core.patches import Patch, Patches
from smdebug_lite.tensorflow import internals, values

# Where `callbacks` comes among each method's positional arguments.
_POSITIONS = {"fit": 5, "evaluate": 6}

# By a model's identity: a reference to the model, and its watcher.
_watchers: dict[int, tuple[weakref.ref[Any], Any]] = {}
_before_fit: list[tuple[type, Callable[[Any], object]]] = []
_patches: dict[tuple[type, str], Patch] = {}


def on_first_fit(callback: Callable[[Any], object], keras_module: Any) -> Callable[[], None]:
    """Have this Keras package call `callback(model)` just before a model that nobody watches fits.

    If the callback watches the model, that very fit is recorded. Returns a function that undoes it.
    """
    entry = keras_module.Model, callback
    _before_fit.append(entry)
    _wrap(keras_module.Model)

    def undo() -> None:
        if entry in _before_fit:
            _before_fit.remove(entry)
        _unwrap_if_unused()

    return undo


def attach(model: Any, watcher: Any) -> None:
    """Add the watcher to the callbacks of this model's calls, inside `watcher.joining()`."""
    key = id(model)
    _watchers[key] = weakref.ref(model, lambda _: _watchers.pop(key, None)), watcher
    bases = reversed(type(model).__mro__)
    _wrap(next(k for k in bases if k.__name__ == "Model" and "keras" in k.__module__))


def detach(watcher: Any) -> None:
    """Leave all of this watcher's models alone."""
    for key, (_, its_watcher) in list(_watchers.items()):
        if its_watcher is watcher:
            _watchers.pop(key, None)
    _unwrap_if_unused()


def _wrap(kind: type) -> None:
    for name in _POSITIONS:
        if (kind, name) not in _patches:
            _patches[kind, name] = Patch(kind, name, functools.partial(_joined, kind, name))


def _unwrap_if_unused() -> None:
    for key, patch in [] if _watchers or _before_fit else list(_patches.items()):
        if patch.undo():
            del _patches[key]


def _joined(kind: type, name: str, method: Any) -> Any:
    position = _POSITIONS[name]

    @functools.wraps(method)
    def joined(model: Any, *args: Any, **kwargs: Any) -> Any:
        for its_kind, callback in list(_before_fit):
            if name == "fit" and its_kind is kind and id(model) not in _watchers:
                callback(model)
        _, watcher = _watchers.get(id(model), (None, None))
        if watcher is None or not watcher._faults.attempt(watcher.can_join):
            return method(model, *args, **kwargs)
        positional, shielding = len(args) > position, watcher._faults.shielding
        given = args[position] if positional else kwargs.get("callbacks")
        with (
            shielding(watcher.joining),
            shielding(_including, watcher.callback, given, model) as callbacks,
        ):
            if callbacks is not None and positional:
                args = (*args[:position], callbacks, *args[position + 1 :])
            elif callbacks is not None:
                kwargs["callbacks"] = callbacks
            return method(model, *args, **kwargs)

    return joined


@contextlib.contextmanager
def _including(hook: Any, given: Any, model: Any) -> Iterator[Any]:
    is_list = values.is_a(given, "CallbackList")
    listed = given.callbacks if is_list else values.leaves(given)
    if any(callback is hook for callback in listed):
        yield given
    elif not is_list:
        yield [*listed, hook]
    else:
        hook.set_model(model)
        hook.set_params(getattr(given, "params", None))
        listed.append(hook)
        try:
            with Patches() as patches:
                for switch in internals.keras_2_batch_switches(given):
                    patches.set(given, switch, True)
                yield given
        finally:
            listed.remove(hook)
