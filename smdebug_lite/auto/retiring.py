"""Closing the hooks of `watch` that nobody will close: a newer one took over, or the model is gone.

Closing takes hooks off PyTorch's own tables and waits for threads, so it happens only where the
user's code is at rest: never within a garbage collection that has interrupted a library.
"""

from __future__ import annotations

import linecache
import os
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import Any

from smdebug_lite.auto import frameworks
from smdebug_lite.auto.listening import Live

_LIBRARIES = ("smdebug_lite", "torch", "keras", "tf_keras", "tensorflow")

_watches: list[Watch] = []


class Watch:
    """One call of `watch`. `folder` is the one that it named, if any."""

    def __init__(self, models: list[Any], folder: str | None, caller: FrameType) -> None:
        self._models = [weakref.ref(frameworks.own_model(m), self._on_freed) for m in models]
        self._folder = folder
        self._module = caller.f_globals.get("__name__")
        self._thread = threading.get_ident()
        self._cell = getattr(_notebook(), "execution_count", None)
        self._line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).strip()
        self._hook: Any = None

    def close_older(self) -> None:
        """Close the hooks that this call replaces."""
        mine = self._parts()
        for old in _watches.copy():
            # The same words in a later cell: a rerun, though the old model may linger.
            rerun = old._cell != self._cell and old._line == self._line and not self._folder
            same_folder = self._folder and self._folder in (old._folder, old._hook.out_dir)
            theirs = old._parts()
            shared = any(id(model()) in theirs for model in self._models)
            if rerun or same_folder or shared or any(id(model()) in mine for model in old._models):
                old._hook.close()
        _tidy()

    def begin(self, hook: Any, listener: Live) -> None:
        """Look after this hook from now on."""
        self._hook, self._listener = hook, listener
        _watches.append(self)
        if (shell := _notebook()) and _tidy not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _tidy)

    def _parts(self) -> set[int]:
        alive = (model for reference in self._models if (model := reference()) is not None)
        return {id(part) for model in alive for part in frameworks.parts_of(model)}

    def _is_orphaned(self) -> bool:
        return all(model() is None for model in self._models)

    def _on_freed(self, _: object) -> None:
        if sys.is_finalizing() or threading.get_ident() != self._thread or self not in _watches:
            return
        frames = traceback.walk_stack(sys._getframe())
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames][1:]
        in_library = any(name.partition(".")[0] in _LIBRARIES for name in modules)
        if self._is_orphaned() and modules[:1] == [self._module] and not in_library:
            self._hook.close()


def _tidy(result: object = None) -> None:
    for watch in _watches.copy():
        if watch._is_orphaned():
            watch._hook.close()
        watch._listener.hand_over()
    _watches[:] = [watch for watch in _watches if not watch._listener.closed]


def _notebook() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watches.clear)
