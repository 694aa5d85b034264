"""What a user can call on a PyTorch hook."""

from __future__ import annotations

import os
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from smdebug_lite.capture import hook as base
from smdebug_lite.capture.session import Framework
from smdebug_lite.capture.settings import Worker
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.pytorch.activations import tensors_in
from smdebug_lite.pytorch.adapter import TorchAdapter
from smdebug_lite.pytorch.call_steps import CallSteps
from smdebug_lite.pytorch.collection import CollectionManager
from smdebug_lite.pytorch.models import OUTPUT
from smdebug_lite.torch_runtime.copier import TorchCopier
from smdebug_lite.torch_runtime.internals import run_while_compiling
from smdebug_lite.torch_runtime.profiling import DataLoaderTap, TorchTracer


@run_while_compiling
def _warn_of_compiled_call() -> None:
    logger.warning(
        "A hook method is called inside a compiled function, where it records nothing. "
        "Return the value from that function, and hand it to the hook outside."
    )


class Hook(base.BaseHook):
    """Records a PyTorch job. A call of a registered model is a step; under `watch`, an update is.

    docs/saving.md explains the arguments, and docs/pytorch.md the tensors' names.
    """

    _manager_class = CollectionManager

    @guarded_for_user
    def register_module(self, module: nn.Module) -> None:
        """Record this model. Register each of several models; a compiled one will do."""
        _check_module("register_module", module)
        if self._session.is_active():
            self._adapter.add_model(module)

    register_hook = register_module

    @guarded_for_user
    def register_loss(self, loss_module: nn.Module) -> None:
        """Record this loss module's inputs and output, under its class's name."""
        _check_module("register_loss", loss_module)
        if self._session.is_active():
            name = self._adapter.add_loss(loss_module)
            collection = self.get_collection(CollectionKeys.LOSSES)
            if not collection.matches(f"{name}{OUTPUT}0"):  # Its class is not called "...Loss".
                collection.include(f"^{re.escape(name + OUTPUT)}")

    @guarded_for_user
    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Save `<tensor_name>_output_<i>` if a due collection matches it, as "nll_loss" does."""
        if is_compiling():
            _warn_of_compiled_call()
        elif self._session.is_recording():
            values = tensors_in(tensor_value) or [tensor_value] * (tensor_value is not None)
            self._faults.attempt(self._adapter.on_value, f"{tensor_name}{OUTPUT}", values)
            if tensor_name not in self._recorded_names:
                self._check_recorded_name(tensor_name)
            self._faults.raise_if_strict()

    @guarded_for_user
    def mark_step(self) -> None:
        """Begin a step now. From the first call on, nothing else does."""
        if is_compiling():
            _warn_of_compiled_call()
        elif self._session.is_active():
            self._faults.attempt(self._adapter.mark_step)
            self._faults.raise_if_strict()

    @guarded_for_user
    def set_mode(self, mode: ModeKeys) -> None:
        """Count the coming steps under this mode. `watch` finds it by itself, unless it is told."""
        self.mode = mode
        self._adapter.told = self.mode
        if self._session.is_active() and not is_compiling():
            self._adapter.adopt_compiled_in_place()

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        if is_compiling():
            _warn_of_compiled_call()
        else:
            super().save_scalar(name, value, sm_metric, timestamp)

    def save_tensor(
        self, tensor_name: str, tensor_value: Any, collections_to_write: Any = "default"
    ) -> None:
        if is_compiling():
            _warn_of_compiled_call()
        else:
            super().save_tensor(tensor_name, tensor_value, collections_to_write)

    def _attach(self, watching: Any) -> TorchAdapter:
        self._recorded_names: set[str] = set()
        self._adapter: TorchAdapter = (watching or CallSteps)(self._session, self._snapshot)
        if profiler := self._session.profiler:
            profiler.attach("pytorch", TorchTracer(), DataLoaderTap(self._faults))
        return self._adapter

    @classmethod
    def _framework(cls) -> Framework:
        known, distributed = super()._framework(), torch.distributed
        worker, versions = known.worker, known.versions | {"torch": str(torch.__version__)}
        if distributed.is_available() and distributed.is_initialized():
            worker = Worker(distributed.get_rank(), distributed.get_world_size())
        return Framework(worker, versions, TorchCopier)

    def _is_in_helper_process(self) -> bool:
        return super()._is_in_helper_process() or torch.utils.data.get_worker_info() is not None

    def _is_one_number(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1 and not value.is_complex()
        return super()._is_one_number(value)

    def _snapshot(self, value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else super()._snapshot(value)

    def _check_recorded_name(self, name: str) -> None:
        self._recorded_names.add(name)
        on = (c for key, c in self.get_collections().items() if self._planner.is_on(key))
        if not any(collection.matches(f"{name}{OUTPUT}0") for collection in on):
            self._faults.notice(
                "unmatched value",
                f"record_tensor_value({name!r}) saves nothing, as no collection that is on matches "
                f"{name + OUTPUT + '0'!r}. End a loss's name with 'loss', or use include_regex.",
            )


def _check_module(method: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        advice = " For a loss function, use hook.record_tensor_value('my_loss', value)."
        raise SMDebugTypeError(
            f"{method} takes a torch.nn.Module, not {module!r:.80}."
            + advice * (method == "register_loss")
        )


def get_hook(
    json_config_path: str | os.PathLike[str] | None = None, create_if_not_exists: bool = False
) -> Hook | None:
    """The latest hook; else, on request, one made from the JSON config; else None.

    Always None if the environment variable USE_SMDEBUG is false.
    """
    return base.get_hook(Hook, json_config_path, create_if_not_exists)
