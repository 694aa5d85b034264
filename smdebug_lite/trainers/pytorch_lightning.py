"""A callback for the `Trainer` of `pytorch_lightning`.

Trainer(callbacks=[WatchCallback("runs/a")])
"""

from pytorch_lightning import Callback

from smdebug_lite.pytorch.trainers.lightning import LightningEvents
from smdebug_lite.trainers.callback import BaseCallback

__all__ = ["WatchCallback"]


class WatchCallback(LightningEvents, BaseCallback, Callback):
    """Does what `smdebug_lite.watch` does, for each `fit()`. See docs/trainers.md."""
