"""A callback for the `Trainer` of `lightning.pytorch`.

Trainer(callbacks=[WatchCallback("runs/a")])
"""

from lightning.pytorch import Callback

from smdebug_lite.pytorch.trainers.lightning import LightningEvents
from smdebug_lite.trainers.callback import BaseCallback

__all__ = ["WatchCallback"]


class WatchCallback(LightningEvents, BaseCallback, Callback):
    """Does what `smdebug_lite.watch` does, for each `fit()`. See docs/trainers.md."""
