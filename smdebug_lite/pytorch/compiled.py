"""Living with torch.compile, whose graphs leave our hooks out.

Hooks on the wrapper that `torch.compile(model)` returns run outside the graph, so steps, weights,
gradients and the model's own inputs and outputs need no change to it. Only to see inner modules
does a step run uncompiled.
"""

from __future__ import annotations

import gc
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

WRAPPED = "_orig_mod"


def _wrapper_class() -> Any:
    # Until torch has imported this module, which takes a second, nothing has been compiled.
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)


def is_wrapper(module: nn.Module) -> bool:
    """Whether `module` is what torch.compile made of another."""
    return isinstance(module, _wrapper_class() or ())


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module."""
    while is_wrapper(module):
        module = getattr(module, WRAPPED)
    return module


def is_compiled(module: nn.Module) -> bool:
    """Whether this module's children run inside a graph."""
    return is_wrapper(module) or module._compiled_call_impl is not None


def existing_wrappers(module: nn.Module) -> list[nn.Module]:
    """The wrappers made of `module` so far. It has no link to them, so the heap is searched."""
    kind = _wrapper_class()
    instances = [obj for obj in gc.get_referrers(kind) if type(obj) is kind] if kind else []
    return [w for w in instances if vars(w).get("_modules", {}).get(WRAPPED) is module]


class Uncompiled:
    """A switch that makes compiled code run eagerly, without recompiling afterwards."""

    def __init__(self) -> None:
        self._stance: ExitStack | None = None

    def begin(self) -> None:
        """Run eagerly from now on."""
        if self._stance is None:
            self._stance = ExitStack()
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))

    def end(self) -> None:
        """Go back to what the job had set."""
        if self._stance is not None:
            stance, self._stance = self._stance, None
            stance.close()
