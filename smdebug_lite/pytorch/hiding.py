"""Taking our module hooks out of sight while torch looks at a model's hooks.

TorchScript would compile them, and `make_graphed_callables` refuses a module that has any.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import nn

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import SharedPatches, Target
from smdebug_lite.pytorch.attach import Lifted

_GRAPHED = "make_graphed_callables"
_faults = Faults()


def _without_our_hooks(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def unhooked(*args: Any, **kwargs: Any) -> Any:
        lifted = _faults.attempt(_lift, [*args, *kwargs.values()])
        try:
            return function(*args, **kwargs)
        finally:
            if lifted:
                _faults.attempt(lifted.put_back)

    return unhooked


def _lift(arguments: list[Any]) -> Lifted:
    given = (each for one in arguments for each in (one if type(one) is tuple else [one]))
    models = [model for model in given if isinstance(model, nn.Module)]
    return Lifted(module for model in models for module in model.modules())


def _targets() -> list[Target]:
    """The script may have imported the function by name, so it is wrapped wherever it is."""
    function = getattr(torch.cuda.graphs, _GRAPHED)
    loaded = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    homes = [module for module in loaded if vars(module).get(_GRAPHED) is function]
    return [
        (torch.jit._recursive, "create_script_module", _without_our_hooks),
        *((home, _GRAPHED, _without_our_hooks) for home in homes),
    ]


PATCHES = SharedPatches(_targets)
