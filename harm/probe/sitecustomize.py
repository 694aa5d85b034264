"""Notes when a Python process starts, reaches its last line and exits, and its peak of memory.

The harness puts this folder on PYTHONPATH, for the bare run as for ours.
"""

import atexit
import json
import os
import sys
import threading
import time
from typing import Any

_PID = os.getpid()


def _note(**facts: Any) -> None:
    if os.getpid() == _PID:
        with open(os.path.join(os.environ["HARM_NOTES"], f"{_PID}.jsonl"), "a") as file:
            file.write(json.dumps(facts) + "\n")


def _at_exit() -> None:
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    on_device = cuda.max_memory_allocated() if cuda and cuda.is_initialized() else 0
    _note(peak_bytes=peak, device_peak_bytes=on_device)


_note(began=time.time(), command=sys.orig_argv[1:])
atexit.register(_at_exit)  # Registered first, so it runs last.
vars(threading)["_register_atexit"](lambda: _note(last_line=time.time()))
