"""The flight recorder for PyTorch. `smdebug_lite.watch` is the way in."""

from smdebug_lite.pytorch.watching.watcher import Watcher

__all__ = ["Watcher"]
