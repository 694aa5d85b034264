"""`watch` and `run`: finding the model, and diagnosing the job as it goes. See docs/run.md."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

Callback = Callable[[dict[str, Any]], Any]


def watch(
    model: Any,
    out_dir: str | os.PathLike[str] | None = None,
    *,
    stop_on: Any = None,
    on_finding: Callback | None = None,
    on_vitals: Callback | None = None,
    **options: Any,
) -> Any:
    """Record a model's training, and say what goes wrong. Returns the hook, a context manager.

    `model` is a PyTorch or Keras model, or a list of PyTorch models. `out_dir` is by default a
    fresh folder in `smdebug_runs`. `stop_on` is True, or the names of the findings that stop
    training. `on_finding` and `on_vitals` are given a dict, on the training thread. The hook's
    `findings` lists the issues found. docs/watch.md has the other options.
    """
    # Every reader imports this module, and none of them needs the recorder or a framework.
    begin = import_module("smdebug_lite.auto.watching").begin
    return begin(model, out_dir, stop_on, on_finding, on_vitals, options, sys._getframe(1))
