"""Which hooks this process has, and what becomes of them at exit, at SIGTERM and in a child."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from smdebug_lite.capture import sigterm
from smdebug_lite.capture.closing import despite_ctrl_c


class Endings(NamedTuple):
    """What to call at exit, before SIGTERM takes effect, and in a forked child."""

    close: Callable[[], None]
    salvage: Callable[[], None]
    disown: Callable[[], None]


_open: dict[int, Endings] = {}
_latest: Any = None
_exiting = False


def watch_over(hook: object, endings: Endings) -> None:
    """Look after a hook until `forget`."""
    _open[id(hook)] = endings
    sigterm.hold(endings.salvage)
    _at_workers_exit(_close_at_exit)


def at_exit(function: Callable[[], None]) -> None:
    """Call it as this process ends."""
    if not _at_workers_exit(function):
        atexit.register(function)


def is_exiting() -> bool:
    """Whether the hooks are being closed because the script has ended."""
    return _exiting


def forget(hook: object) -> None:
    """Stop watching over a hook."""
    _forget(id(hook))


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


def _at_workers_exit(function: Callable[[], None]) -> bool:
    """The children of multiprocessing leave by os._exit, which skips atexit."""
    if "multiprocessing" not in sys.modules:
        return False
    from multiprocessing import parent_process, util

    if is_worker := parent_process() is not None:
        util.Finalize(None, function, exitpriority=0)
    return is_worker


def _close_at_exit() -> None:
    global _exiting
    _exiting = True
    _close_all()


def _forget(key: int) -> None:
    if endings := _open.get(key):
        sigterm.release(endings.salvage)
        _open.pop(key, None)


def _close_all() -> None:
    while _open:
        key = next(iter(_open))
        try:
            despite_ctrl_c(_open[key].close)
        except BaseException:
            _forget(key)
            _close_all()  # One strict hook's error must not cost another its data.
            raise
        _forget(key)


def _disown_all() -> None:
    global _exiting
    _exiting = False
    while _open:
        _open.popitem()[1].disown()


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
