"""A hook's last writes, which neither a failure, Ctrl-C nor SIGTERM may skip."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from smdebug_lite.capture.recorder import Recorder
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.profiler.session import Profiler

# For a short step to come to its end, after which the training thread begins no other.
_STEP_SECONDS = 0.1
# For readings from a device, which never come if a collective is in their way.
_OWED_SECONDS = 1.0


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
