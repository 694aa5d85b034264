"""Which hooks this process has, and what becomes of them at exit, at SIGTERM and in a child.

Neither a failure, Ctrl-C nor SIGTERM may skip a hook's last writes.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from smdebug_lite.capture import sigterm
from smdebug_lite.capture.recorder import Recorder
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.profiler.session import Profiler

# For a short step to come to its end, after which the training thread begins no other.
_STEP_SECONDS = 0.1
# For readings from a device, which never come if a collective is in their way.
_OWED_SECONDS = 1.0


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


def run_all(closers: Sequence[Callable[[], None]], faults: Faults) -> None:
    """Call each, whatever became of those before it; Ctrl-C is passed on afterwards."""
    try:
        closers[0]()
    except Exception as error:
        faults.report("internal errors", "Closing the hook failed", error)
    finally:
        if closers[1:]:
            run_all(closers[1:], faults)


def despite_ctrl_c(close: Callable[[], None]) -> None:
    """One Ctrl-C waits until `close`, which can be repeated, is done. A second does not."""
    try:
        close()
    except (KeyboardInterrupt, SystemExit):  # The latter from a signal handler of the script's.
        close()
        raise


def before_sigterm(
    hand_over_owed: Callable[[], None], recorder: Recorder | None, profiler: Profiler | None
) -> None:
    """Write what has been recorded. The training thread may be anywhere, and may be running."""

    def hand_over() -> None:
        with contextlib.suppress(Exception):
            hand_over_owed()

    time.sleep(_STEP_SECONDS)
    HiddenThread("last readings", hand_over).join(_OWED_SECONDS)
    if recorder:
        recorder.salvage("SIGTERM")
    if profiler:
        with contextlib.suppress(Exception):
            profiler.close()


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
