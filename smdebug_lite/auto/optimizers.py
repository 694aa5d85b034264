"""Finding a script's PyTorch models: they are the ones whose parameters an optimizer is given."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from smdebug_lite.auto.frameworks import is_keras_model

# A search goes through the whole heap. After the first few, they get this share of the time.
_FREE_SEARCHES = 8
_SEARCH_SHARE = 0.01


class OptimizerWatch:
    """Calls `on_model` with each model, within `contained(function, *args)`."""

    def __init__(
        self, torch: Any, on_model: Callable[[Any], None], contained: Callable[..., None]
    ) -> None:
        self._torch, self._on_model, self._contained = torch, on_model, contained
        # By identity, since tensors compare by value: the parameters that need no search.
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._searches, self._searched_seconds, self._began = 0, 0.0, time.monotonic()
        self._on = True
        self._first_update: Any = None
        self._updated = False
        self._original = original = torch.optim.Optimizer.add_param_group

        @wraps(original)
        def add_param_group(optimizer: Any, param_group: Any) -> Any:
            result = original(optimizer, param_group)
            if self._on and not torch.compiler.is_compiling():
                contained(self._on_group, optimizer)
            return result

        self._wrapper = torch.optim.Optimizer.add_param_group = add_param_group

    def remove(self) -> None:
        """Stop listening."""
        self._on = False
        if self._torch.optim.Optimizer.add_param_group is self._wrapper:
            self._torch.optim.Optimizer.add_param_group = self._original
        if self._first_update:
            self._first_update.remove()

    def _on_group(self, optimizer: Any) -> None:
        # Plain tensors, such as an input under attack, are in no model.
        given = (p for group in optimizer.param_groups[-1:] for p in group["params"])
        parameters = (p for p in given if isinstance(p, self._torch.nn.Parameter))
        new = [p for p in parameters if id(p) not in self._known]
        allowed = _SEARCH_SHARE * (time.monotonic() - self._began)
        if not new or (self._searches >= _FREE_SEARCHES and self._searched_seconds > allowed):
            return
        from smdebug_lite.pytorch.watching.surroundings import models_updated_by

        self._known.update({id(p): p for p in new})
        began = time.monotonic()
        if models := models_updated_by(new):
            self._take(models)
        else:
            self._searches += 1
            self._searched_seconds += time.monotonic() - began

    def _take(self, models: list[Any]) -> None:
        for model in models:
            self._known.update({id(p): p for p in model.parameters()})
            if not is_keras_model(model):  # That is watched when it is fitted.
                self._on_model(model)
        if self._first_update is None:
            from smdebug_lite.pytorch.watching.watcher import register_optimizer_step_post_hook

            self._first_update = register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._torch.compiler.is_compiling() and not self._updated:
            self._updated = True
            self._contained(self._find_the_trained, optimizer)

    def _find_the_trained(self, optimizer: Any) -> None:
        """An optimizer with no gradients may hold a copy of the model that the script trains."""
        from smdebug_lite.pytorch.watching.surroundings import outermost_modules

        def has_gradients(parameters: Any) -> bool:
            return any(p.is_leaf and p.grad is not None for p in parameters)

        if not has_gradients(p for group in optimizer.param_groups for p in group["params"]):
            self._take([m for m in outermost_modules() if has_gradients(m.parameters())])
