"""The PyTorch hook: it ties the job's events to the recorder."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer

from smdebug_lite.capture import hook as base
from smdebug_lite.capture.settings import Worker
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.pytorch import census, compiled, hiding, sharding
from smdebug_lite.pytorch.activations import Activations, tensors_in
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.backward import BackwardWatch
from smdebug_lite.pytorch.calls import ModelCalls
from smdebug_lite.pytorch.collection import Collection, CollectionManager
from smdebug_lite.pytorch.copier import TorchCopier
from smdebug_lite.pytorch.gradients import MAX_WAIT_STEPS, Gradients
from smdebug_lite.pytorch.internals import in_reentrant_checkpoint, run_while_compiling
from smdebug_lite.pytorch.losses import Losses
from smdebug_lite.pytorch.models import OUTPUT, Models, Selection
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
    _search = "always"  # For older objects: see `Census`.
    _no_step_advice = (
        "A step is a call of a model given to register_module. If that runs inside a compiled "
        "function, call hook.mark_step() before it."
    )

    @guarded_for_user
    def register_module(self, module: nn.Module) -> None:
        """Record this model. Register each of several models; a compiled one will do."""
        model = compiled.unwrap(_checked_module("register_module", module))
        if self._is_active() and (label := self._models.add(model)):
            if sharding.has_flat_shards(model):
                self._faults.notice(
                    "flat shards",
                    "Under FullyShardedDataParallel, weights, gradients and their norms are each "
                    "rank's own flat pieces. With fully_shard (FSDP2) they are recorded whole.",
                )
            self._watch_process()
            self._pace.forget_optimizers()
            self._module_requests = -1
            calls = ModelCalls(model, label, self._on_call, self._on_return, self._faults)
            self._calls.append(calls)
            census.note(module)
            for wrapper in census.wrappers_of(model):
                calls.adopt(wrapper)
            if self._gradients:
                self._gradients.optimizers.update(census.instances(Optimizer))

    register_hook = register_module

    @guarded_for_user
    def register_loss(self, loss_module: nn.Module) -> None:
        """Record this loss module's inputs and output, under its class's name."""
        loss = _checked_module("register_loss", loss_module)
        if self._is_active():
            self._take_census()
            name = self._losses.add(loss)
            self._module_requests = -1
            collection = self.get_collection(CollectionKeys.LOSSES)
            if not collection.matches(f"{name}{OUTPUT}0"):  # Its class is not called "...Loss".
                collection.include(f"^{re.escape(name + OUTPUT)}")

    @guarded_for_user
    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Save `<tensor_name>_output_<i>` if a due collection matches it, as "nll_loss" does."""
        if is_compiling():
            _warn_of_compiled_call()
        elif self._is_recording():
            values = tensors_in(tensor_value) or [tensor_value] * (tensor_value is not None)
            contained(self._on_value, self._faults)(f"{tensor_name}{OUTPUT}", values)
            if tensor_name not in self._recorded_names:
                self._check_recorded_name(tensor_name)
            self._faults.raise_if_strict()

    @guarded_for_user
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

    @guarded_for_user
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
        self._losses = Losses(self._on_loss, self._faults)
        self._recorded_names: set[str] = set()
        self._process_hooks: list[Any] = []
        self._census: census.Census | None = None
        self._blind_backward = BackwardWatch(self._on_blind_backward, lambda _: None, self._faults)
        self._left_graph: list[bool] = []
        self._selection: Selection | None = None
        self._activations: Activations | None = None
        self._gradients: Gradients | None = None
        self._phases: Phases | None = None
        self._early_values: deque[tuple[str, list[Any]]] = deque(maxlen=64)
        self._module_requests = -1
        super()._start(resume, max_buffer_bytes)
        self._has_peers = self._worker().world_size > 1
        if self._recorder:
            self._activations = Activations(self._recorder)
        if self._profiler:
            self._phases = Phases(self._profiler, self._faults)
            self._profiler.attach("pytorch", TorchTracer(), DataLoaderTap(self._faults))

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
                self._gradients.review(math.inf)
                self._losses.warn_if_never_saved()
        finally:
            self._take_off()

    def _take_off(self) -> None:
        if self._activations:
            self._activations.begin(None, None)
        own = self._losses, self._blind_backward, self._gradients, self._phases, self._census
        hiding.PATCHES.release(self)
        for part in (*self._calls, *self._process_hooks, *own):
            if part is not None:
                part.remove()
        self._activations = self._gradients = self._phases = None

    def _disown(self) -> None:
        super()._disown()
        self._take_off()

    # Setting up.

    def _is_active(self) -> bool:
        return not (self._closed or self._foreign)

    def _take_census(self) -> None:
        if self._census is None:
            hiding.PATCHES.hold(self)
            self._census = census.Census(self._search)

    def _watch_process(self) -> None:
        if self._process_hooks:
            return
        self._take_census()
        updates = self._updates = UpdateWatch(self._on_update, self._faults)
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
                if calls.model() in (child, compiled.replica(child)):
                    calls.adopt(parent)
            self._losses.adopt(parent, child)

    def _adopt_compiled_in_place(self) -> bool:
        adopted = [calls.adopt_compiled_in_place() for calls in self._calls if self._is_active()]
        return any(adopted)

    def _prepare_collections(self) -> None:
        """Turn `add_module_tensors` requests into patterns, now that modules have names."""
        if self._module_requests != Collection.requests:
            self._module_requests = Collection.requests
            for name, collection in self.get_collections().items():
                named = isinstance(collection, Collection) and collection.name_modules(
                    self._name_of
                )
                for module in named or ():
                    message = f"A {type(module).__name__} in collection {name!r} is not saved"
                    self._faults.notice(message, f"{message}: it is no part of a registered model.")
        if self._counter.at is None:
            self._check_before_first_step()

    def _name_of(self, module: nn.Module) -> str | None:
        return self._losses.names.get(module) or self._models.name_of(module)

    def _check_recorded_name(self, name: str) -> None:
        self._recorded_names.add(name)
        on = (c for key, c in self.get_collections().items() if self._planner.is_on(key))
        if not any(collection.matches(f"{name}{OUTPUT}0") for collection in on):
            self._faults.notice(
                "unmatched value",
                f"record_tensor_value({name!r}) saves nothing, as no collection that is on matches "
                f"{name + OUTPUT + '0'!r}. End a loss's name with 'loss', or use include_regex.",
            )

    # The job's events.

    def _begin(self, grad_enabled: bool) -> None:
        trains = grad_enabled and self.mode not in _NO_TRAINING
        self._pace.began(trains)
        was_due = self._selection is not None or self._counter.at is None
        if self._has_peers and self._recorder and self._models.are_sharded():
            self._recorder.expect_shards()
        step, gradients = self._begin_step(), self._gradients
        if gradients and gradients.waits:
            gradients.review(self.step - MAX_WAIT_STEPS)
        if not (step or was_due) or not (self._recorder and self._activations):
            return
        selection = self._selection = self._models.select(step.plan) if step else None
        self._activations.begin(step, selection)
        self._losses.listen(bool(step or self._pace.blind))
        while self._early_values:
            self._activations.save(*self._early_values.popleft())
        if step and selection:
            self._losses.note_due_step(step.plan)
            for slot in selection.values:
                parameter = slot.home.parameter()
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    self._recorder.save(step, slot.keep, parameter)
            if gradients and trains and selection.gradients:
                gradients.begin(step, selection.gradients)

    def _on_call(self, label: str, args: Any, kwargs: Any, in_graph: bool) -> bool:
        pace = self._pace
        if not pace.marked:
            if self._module_requests != Collection.requests or self._counter.at is None:
                self._prepare_collections()
            grad_enabled = torch.is_grad_enabled() or in_reentrant_checkpoint()
            if pace.blind:
                pace.blind, pace.unanswered_call = not grad_enabled, True
            self._begin(grad_enabled)
        due = self._selection is not None
        if due:
            self._save_call(label, args, kwargs, in_graph)
        if self._phases and self._profiler and self._profiler.enabled:
            self._phases.forward_begins(label)
            return True
        return due

    def _save_call(self, label: str, args: Any, kwargs: Any, in_graph: bool) -> None:
        if self._activations:
            self._activations.save_inputs(label, args, kwargs)
            in_graph = in_graph or self._models.has_compiled_forward(label)
            self._left_graph.append(self._activations.tap(label, in_graph))

    def _on_return(self, label: str, output: Any) -> None:
        if self._phases:
            self._phases.forward_ended(label)
        if self._left_graph and self._activations:
            if self._left_graph.pop():
                self._activations.leave_graph()
            self._activations.save_outputs(label, output)

    def _on_loss(self, name: str, args: Any, kwargs: Any, output: Any) -> None:
        self._on_value(name + OUTPUT, tensors_in(output))
        if self._selection and self._activations:
            self._activations.save_inputs(name, args, kwargs)

    def _on_value(self, prefix: str, values: list[Any]) -> None:
        if self._pace.loss_begins_step(self.mode in _NO_TRAINING):
            self._begin(True)
        if self._counter.at is None:
            self._early_values.append((prefix, [self._snapshot(value) for value in values]))
            return
        self._losses.note_value(self._selection is not None)
        if self._selection and self._activations:
            self._activations.save(prefix, values)

    def _on_blind_backward(self, roots: object) -> None:
        if self.mode not in _NO_TRAINING and self._pace.loss_begins_step(evaluating=False):
            self._begin(True)

    def _on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        gradients = self._gradients
        if self._pace.update_begins_step(optimizer, first=self._counter.at is None):
            self._follow_optimizer()
        self._pace.updated(optimizer)
        if gradients:
            gradients.on_update(optimizer, skipped)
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
        self._losses.listen(True)
        self._blind_backward.switch(True)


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
