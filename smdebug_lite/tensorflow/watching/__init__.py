"""The flight recorder for Keras. docs/watch-keras.md says what it can see, and where."""

from smdebug_lite.tensorflow.watching.attaching import on_first_fit
from smdebug_lite.tensorflow.watching.watcher import KerasWatcher

__all__ = ["KerasWatcher", "on_first_fit"]
