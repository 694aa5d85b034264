"""A flight recorder for model training, with smdebug's API and files.

Record with `smdebug_lite.watch` or `smdebug_lite.pytorch.Hook`; read with
`smdebug_lite.trials.create_trial`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from smdebug_lite import aliases
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.modes import ModeKeys as modes
from smdebug_lite.core.reduction_config import ReductionConfig
from smdebug_lite.core.save_config import SaveConfig, SaveConfigMode
from smdebug_lite.core.version import VERSION as __version__

aliases.install()

__all__ = [
    "CollectionKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "__version__",
    "modes",
    "watch",
]


def watch(
    model: Any,
    out_dir: str | os.PathLike[str] | None = None,
    *,
    stop_on: Any = None,
    on_finding: Callable[[dict[str, Any]], Any] | None = None,
    on_vitals: Callable[[dict[str, Any]], Any] | None = None,
    **options: Any,
) -> Any:
    """Record a model's training, and say what goes wrong. Returns the hook, a context manager.

    `model` is a PyTorch or Keras model, or a list of PyTorch models. `out_dir` is by default a
    fresh folder in `smdebug_runs`. `stop_on` is True, or the names of the findings that stop
    training. `on_finding` and `on_vitals` are given a dict, on the training thread. The hook's
    `findings` lists the issues found. docs/watch.md has the other options.
    """
    # Every reader imports this module, and none of them needs the recorder or a framework.
    from smdebug_lite.auto.watching import begin

    return begin(model, out_dir, stop_on, on_finding, on_vitals, options, sys._getframe(1))
