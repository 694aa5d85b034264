"""The PyTorch hook: it ties the job's events to the recorder."""

from __future__ import annotations

import math
import os
import re
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer

from smdebug_lite.capture import hook as base
from smdebug_lite.capture.settings import Worker
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.pytorch import compiled
from smdebug_lite.pytorch.activations import Activations, tensors_in
from smdebug_lite.pytorch.attach import Attachments, contained
from smdebug_lite.pytorch.backward import BackwardWatch
from smdebug_lite.pytorch.calls import ModelCalls
from smdebug_lite.pytorch.collection import Collection, CollectionManager
from smdebug_lite.pytorch.copier import TorchCopier
from smdebug_lite.pytorch.gradients import MAX_WAIT_STEPS, Gradients
from smdebug_lite.pytorch.internals import run_while_compiling
from smdebug_lite.pytorch.models import INPUT, OUTPUT, Models, Selection
from smdebug_lite.pytorch.optimizers import UpdateWatch
from smdebug_lite.pytorch.pace import Pace
from smdebug_lite.pytorch.phases import Phases
from smdebug_lite.pytorch.profiling import TorchTracer
from smdebug_lite.pytorch.profiling_loader import DataLoaderTap

_NO_TRAINING = (ModeKeys.EVAL, ModeKeys.PREDICT)


@run_while_compiling
def _warn_of_compiled_call() -> None:
    logger.warning(
        "A hook method is called inside a compiled function, where it records nothing. "
        "Return the value from that function, and hand it to the hook outside."
    )


class Hook(base.BaseHook):
    """Records a PyTorch job. Each call of a registered model begins a step.

    docs/saving.md explains the arguments, and docs/pytorch.md the tensors' names.
    """

    _manager_class = CollectionManager
    _copier = TorchCopier
    _no_step_advice = "Call hook.register_module(model) before training, or hook.mark_step()."

    def register_module(self, module: nn.Module) -> None:
        """Record this model. Register each of several models; a compiled one will do."""
        model = compiled.unwrap(_checked_module("register_module", module))
        if self._is_active() and (label := self._models.add(model)):
            self._watch_process()
            self._pace.forget_optimizers()
            self._module_requests = -1
            self._calls.append(
                ModelCalls(model, label, self._on_call, self._on_return, self._faults)
            )

    register_hook = register_module

    def register_loss(self, loss_module: nn.Module) -> None:
        """Record this loss module's inputs and output, under its class's name."""
        loss = _checked_module("register_loss", loss_module)
        if self._is_active() and loss not in self._losses:
            self._losses[loss] = type(compiled.unwrap(loss)).__name__
            self._unheard_losses.add(self._losses[loss])
            self._module_requests = -1
            self._loss_hooks.remove()
            self._listen_to_losses(True)

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Save `<tensor_name>_output_<i>` if a due collection matches it, as "nll_loss" does."""
        if is_compiling():
            _warn_of_compiled_call()
        elif self._is_recording():
            values = tensors_in(tensor_value) or [tensor_value] * (tensor_value is not None)
            contained(self._on_value, self._faults)(f"{tensor_name}{OUTPUT}", values)
            self._faults.raise_if_strict()

    def mark_step(self) -> None:
        """Begin a step now. From the first call on, calls of the model no longer do."""
        if is_compiling():
            _warn_of_compiled_call()
        elif self._is_active():
            self._pace.marked = True
            self._adopt_compiled_in_place()
            self._prepare_collections()
            contained(self._begin, self._faults)(torch.is_grad_enabled())
            self._faults.raise_if_strict()

    def set_mode(self, mode: ModeKeys) -> None:
        super().set_mode(mode)
        if not is_compiling():
            self._adopt_compiled_in_place()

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

    # What the base class asks of an adapter.

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._models = Models()
        self._pace = Pace(self._models.parameter_ids)
        self._calls: list[ModelCalls] = []
        self._losses: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._loss_hooks = Attachments(self._faults)
        # These may run inside a graph, which would be compiled again if their hook came and went.
        self._unheard_losses: set[str] = set()
        self._process_hooks: list[Any] = []
        self._uncompiled = compiled.Uncompiled()
        self._backward = BackwardWatch(self._on_backward, self._faults)
        self._selection: Selection | None = None
        self._activations: Activations | None = None
        self._gradients: Gradients | None = None
        self._phases: Phases | None = None
        self._early_values: dict[str, list[Any]] = {}
        self._module_requests = -1
        super()._start(resume, max_buffer_bytes)
        if self._recorder:
            self._activations = Activations(self._recorder)
        if self._profiler:
            self._phases = Phases(self._profiler, self._faults)
            self._profiler.attach("pytorch", TorchTracer(), DataLoaderTap())

    def _worker(self) -> Worker:
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            return Worker(distributed.get_rank(), distributed.get_world_size())
        return super()._worker()

    def _versions(self) -> dict[str, str]:
        return super()._versions() | {"torch": str(torch.__version__)}

    def _is_in_helper_process(self) -> bool:
        return super()._is_in_helper_process() or torch.utils.data.get_worker_info() is not None

    def _is_one_number(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1 and not value.is_complex()
        return super()._is_one_number(value)

    def _snapshot(self, value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else super()._snapshot(value)

    def _detach(self) -> None:
        try:
            if self._gradients:
                self._gradients.give_up_before(math.inf)
        finally:
            self._uncompiled.end()
            self._pace.forget_optimizers()
            if self._activations:
                self._activations.begin(None, None)
            for part in (*self._calls, *self._process_hooks, self._loss_hooks, self._phases):
                if part is not None:
                    part.remove()
            self._activations = self._gradients = self._phases = None

    def _disown(self) -> None:
        super()._disown()
        self._gradients = None
        self._detach()

    # Setting up.

    def _is_active(self) -> bool:
        return not (self._closed or self._foreign)

    def _watch_process(self) -> None:
        if self._process_hooks:
            return
        updates = UpdateWatch(self._on_update, self._faults)
        on_change = contained(self._on_model_change, self._faults)
        self._process_hooks = [
            updates,
            module_hooks.register_module_module_registration_hook(on_change),
            module_hooks.register_module_parameter_registration_hook(on_change),
        ]
        if self._recorder:
            self._gradients = Gradients(self._recorder, updates)

    def _on_model_change(self, parent: nn.Module, name: str, child: Any) -> None:
        self._models.note_change(parent)
        if name == compiled.WRAPPED and compiled.is_wrapper(parent):
            for calls in self._calls:
                if calls.model() is child:
                    calls.adopt_wrapper(parent)

    def _adopt_compiled_in_place(self) -> bool:
        adopted = [calls.adopt_compiled_in_place() for calls in self._calls if self._is_active()]
        return any(adopted)

    def _listen_to_losses(self, on: bool) -> None:
        if not on:
            self._loss_hooks.remove()
        elif not self._loss_hooks:
            for loss, name in self._losses.items():
                self._loss_hooks.after(loss, partial(self._on_loss, name))

    def _prepare_collections(self) -> None:
        """Turn `add_module_tensors` requests into patterns, now that modules have names."""
        if self._module_requests != Collection.requests:
            self._module_requests = Collection.requests
            for collection in self.get_collections().values():
                for request in list(getattr(collection, "modules", ())):
                    self._name_module(collection, request)
        if self._counter.at is None:
            self._check_before_first_step()

    def _name_module(self, collection: Collection, request: tuple[nn.Module, bool, bool]) -> None:
        module, inputs, outputs = request
        if name := self._losses.get(module) or self._models.name_of(module):
            sides = [INPUT] * bool(inputs) + [OUTPUT] * bool(outputs)
            collection.include([rf"^{re.escape(name + side)}" for side in sides])
            collection.modules.remove(request)
        else:
            message = f"A {type(module).__name__} in collection {collection.name!r} is not saved"
            self._faults.notice(message, f"{message}: it is no part of a registered model.")

    # The job's events.

    def _begin(self, grad_enabled: bool) -> None:
        trains = grad_enabled and self.mode not in _NO_TRAINING
        self._pace.began(trains)
        was_due = self._selection is not None or self._counter.at is None
        step, gradients = self._begin_step(), self._gradients
        if gradients and gradients.waits:
            gradients.give_up_before(self.step - MAX_WAIT_STEPS)
        if not (step or was_due) or not (self._recorder and self._activations):
            return
        self._uncompiled.end()
        selection = self._selection = self._models.select(step.plan) if step else None
        self._activations.begin(step, None if self._pace.blind else selection)
        self._listen_to_losses(bool(step or self._pace.blind or self._unheard_losses))
        while self._early_values:
            self._activations.save(*self._early_values.popitem())
        if step and selection:
            for slot in selection.values:
                parameter = slot.parameter()
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    self._recorder.save(step, slot.keep, parameter)
            if gradients and trains and selection.gradients:
                gradients.begin(step, selection.gradients)

    def _on_call(self, label: str, args: Any, kwargs: Any, in_graph: bool) -> bool:
        pace = self._pace
        if not pace.marked:
            if self._module_requests != Collection.requests or self._counter.at is None:
                self._prepare_collections()
            grad_enabled = torch.is_grad_enabled()
            if grad_enabled:
                pace.blind = False
            self._begin(grad_enabled)
        selection = self._selection
        if selection and self._activations:
            if selection.taps and (in_graph or selection.taps_in_graph):
                self._uncompiled.begin()
            self._activations.save_inputs(label, args, kwargs)
        if self._phases and self._profiler and self._profiler.enabled:
            self._phases.forward_begins(label)
            return True
        return selection is not None

    def _on_return(self, label: str, output: Any) -> None:
        if self._phases:
            self._phases.forward_ended(label)
        if self._selection and self._activations:
            self._activations.save_outputs(label, output)
            if self._gradients and self._gradients.needs_backward():
                self._backward.watch(output)
            # Otherwise it lasts until the update: backward may run checkpointed parts again.
            if not self._pace.trains:
                self._uncompiled.end()

    def _on_loss(self, name: str, args: Any, kwargs: Any, output: Any) -> None:
        self._unheard_losses.discard(name)
        self._on_value(name + OUTPUT, tensors_in(output))
        if self._selection and self._activations:
            self._activations.save_inputs(name, args, kwargs)

    def _on_value(self, prefix: str, values: list[Any]) -> None:
        if self._pace.loss_begins_step():
            self._begin(True)
        if self._counter.at is None:
            self._early_values[prefix] = [self._snapshot(value) for value in values]
        elif self._selection and self._activations:
            self._activations.save(prefix, values)

    def _on_backward(self, start_us: int) -> None:
        if self._gradients:
            self._gradients.on_backward()

    def _on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        gradients = self._gradients
        if self._pace.update_begins_step(optimizer, first=self._counter.at is None):
            self._follow_optimizer()
        self._pace.updated(optimizer)
        if gradients:
            gradients.on_update(optimizer, skipped)
        if self._selection:
            self._uncompiled.end()
        if self._phases and self._profiler and self._profiler.enabled and not skipped:
            self._phases.update_begins()

    def _follow_optimizer(self) -> None:
        """Begin the step of an update whose forward pass we did not see."""
        if not self._adopt_compiled_in_place():
            self._faults.notice(
                "unseen calls",
                "The model's calls cannot be seen: it runs inside a compiled function, or through "
                ".forward(). Steps follow the optimizer instead, and hold no activations.",
            )
        self._pace.blind = True
        self._prepare_collections()
        self._begin(True)
        self._listen_to_losses(True)


def _checked_module(method: str, module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        advice = " For a loss function, use hook.record_tensor_value('my_loss', value)."
        raise SMDebugTypeError(
            f"{method} takes a torch.nn.Module, not {module!r:.80}."
            + advice * (method == "register_loss")
        )
    return module


def get_hook(
    json_config_path: str | os.PathLike[str] | None = None, create_if_not_exists: bool = False
) -> Hook | None:
    """The latest hook; else, on request, one made from the JSON config; else None.

    Always None if the environment variable USE_SMDEBUG is false.
    """
    return base.get_hook(Hook, json_config_path, create_if_not_exists)
