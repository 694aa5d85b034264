"""Which hooks this process has, and what becomes of them at exit and in a child process."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

# For each open hook: how to close it, and how to make it let go of its parent's files.
_open: dict[int, tuple[Callable[[], None], Callable[[], None]]] = {}
_latest: Any = None


def watch_over(hook: object, close: Callable[[], None], disown: Callable[[], None]) -> None:
    """Have a hook closed at exit, and made inert in a forked child."""
    _open[id(hook)] = (close, disown)
    if "multiprocessing" in sys.modules:
        from multiprocessing import parent_process, util

        if parent_process() is not None:  # Its children leave by os._exit, which skips atexit.
            util.Finalize(None, _close_all, exitpriority=0)


def forget(hook: object) -> None:
    """Stop watching over a hook."""
    _open.pop(id(hook), None)


def latest_hook() -> Any:
    """The hook made or set last, if any."""
    return _latest


def set_hook(custom_hook: Any) -> None:
    """Make `get_hook` return this hook."""
    global _latest
    _latest = custom_hook


def del_hook() -> None:
    """Make `get_hook` forget its hook, which goes on recording until it is closed."""
    set_hook(None)


def is_reimporting_main() -> bool:
    """Whether this is a spawned child that is running the top level of its parent's script."""
    module = sys.modules.get("multiprocessing")
    return module is not None and getattr(module.current_process(), "_inheriting", False)


def _close_all() -> None:
    while _open:
        close, _ = _open.pop(next(iter(_open)))
        try:
            close()
        except BaseException:
            _close_all()  # One strict hook's error must not cost another its data.
            raise


def _disown_all() -> None:
    while _open:
        _open.popitem()[1][1]()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
