"""Running a kept call again, with every operation checked, and without a trace in the job.

The call runs on a stand-in for the model. That shares the weights' memory, which it may not write
to, and has its own buffers and attributes, so there is nothing to restore but the random state.
It ends early if it runs out of time, or raises the job's peak of memory by more than the budget.
"""

from __future__ import annotations

import contextlib
import copy
import random
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from smdebug_lite.capture.flight import memory
from smdebug_lite.pytorch import model_calls
from smdebug_lite.pytorch.activations import tensors_in
from smdebug_lite.pytorch.watching.call_buffer import HeldTensors, KeptCall
from smdebug_lite.pytorch.watching.provenance import (
    BATCH,
    STATE,
    Cause,
    Provenance,
    Refused,
    has_peers,
)
from smdebug_lite.torch_runtime import device, sharding
from smdebug_lite.torch_runtime.internals import unobserved

# Batch norm writes its running statistics without declaring it, so small buffers are always copied.
_ALWAYS_COPIED_BYTES = 1 << 18
_NO_MEMORY = "that would take more memory than the budget allows"
_STATEFUL = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.ndarray)
_CONTAINERS = (list, dict, set, OrderedDict, deque)
_PARALLEL = ("torch.nn.parallel.distributed", "torch.distributed", "deepspeed", "megatron")


class Limits:
    """What all replays of one incident may take. `where` is the model's GPU, if it has one."""

    def __init__(self, where: torch.device | None, seconds: float) -> None:
        self._where, self._deadline = where, time.perf_counter() + seconds
        self.room = int(memory.REPLAY_PART * device.memory_allowance(where))
        self._peak = device.peak_bytes(where)
        self._highest = self._peak + self.room

    def is_out_of_time(self) -> bool:
        """Whether the time is used up."""
        return time.perf_counter() > self._deadline

    def check(self) -> None:
        """Raise if either is passed."""
        if self.is_out_of_time():
            raise Refused("that would take longer than the budget allows")
        if (peak := device.peak_bytes(self._where)) > self._highest:
            raise Refused(_NO_MEMORY)
        if peak > self._peak:
            self._peak = peak
            memory.give_back_free_pages()

    def fits(self, nbytes: int) -> bool:
        """Whether so much more can be allocated now."""
        return device.bytes_in_use(self._where) + nbytes <= self._highest


@dataclass
class ModuleCall:
    """A module's call within the replay, with the autograd nodes that it made."""

    path: str
    module: nn.Module
    inputs: HeldTensors
    random_state: Tensor
    first_node: int
    end_node: float = np.inf


@dataclass
class Outcome:
    """What a replay found. `cause` is None if everything was finite, or deliberately not."""

    phase: str
    cause: Cause | None
    masked: bool = False  # The output holds deliberate infinities.


def why_unsafe(call: KeptCall) -> str | None:
    """What forbids a replay, as the end of a sentence; None if nothing does."""
    module = call.entry.module()
    if module is None or any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()):
        return "the model is gone, or is TorchScript"
    given = (*module.parameters(), *call.tensors())
    if sharding.fsdp_parameters(module.modules()) or any(map(sharding.is_distributed, given)):
        return "its parameters are sharded"
    # These hold state that the ranks share. Any other collective is stopped as the replay meets it.
    if has_peers() and any(map(_is_parallel, module.modules())):
        return "the model may call collectives"
    return call.why_not_repeatable() or None


def replay(call: KeptCall, backward: bool, limits: Limits) -> Outcome:
    """Run the forward pass; and, if that is finite and `backward` is set, a backward pass too."""
    if not backward:
        # This needs no activation kept, unless the model takes gradients itself.
        with contextlib.suppress(Exception), _saving_nothing():
            return _replay(call, False, limits)
    return _replay(call, backward, limits)


def _saving_nothing() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)


def _replay(call: KeptCall, backward: bool, limits: Limits) -> Outcome:
    original = call.entry.module()
    assert original is not None
    calls = _CallStack(limits.room // 4)
    provenance = Provenance(calls.current, limits.check)
    copies = _Copies(provenance, limits)
    with _as_it_was(call), contextlib.closing(calls):
        model = copies.stand_in(original)
        inputs = list(map(copies.tensor, call.tensors()))
        args, kwargs = call.arguments(inputs)
        calls.listen(model)
        for number, tensor in enumerate(inputs):
            provenance.give(tensor, BATCH, f"input_{number}")
        for name, buffer in model.named_buffers():
            provenance.give(buffer, STATE, name)
        with provenance:
            outputs = tensors_in(model(*args, **kwargs))
        causes = [cause for cause in map(provenance.cause_of, outputs) if cause]
        if blamed := [cause for cause in causes if not cause.deliberate or cause.source == BATCH]:
            return Outcome("forward", blamed[0])
        if not backward:
            return Outcome("forward", None, masked=bool(causes))
        gradients = (p.grad for p in original.parameters() if p.grad is not None)
        if not limits.fits(max((g.nbytes for g in gradients if not g.is_sparse), default=0)):
            raise Refused(_NO_MEMORY)
        provenance.locate = calls.of_running_node
        return Outcome("backward", _backward(model, outputs, provenance))


def _is_parallel(module: nn.Module) -> bool:
    homes = (kind.__module__ for kind in type(module).__mro__)
    return any(home.startswith(_PARALLEL) and "checkpoint" not in home for home in homes)


def _backward(model: nn.Module, outputs: list[Tensor], provenance: Provenance) -> Cause | None:
    # The loss is not ours to run again. Any finite gradient from it shows the model's own faults.
    outputs = [output for output in outputs if output.requires_grad]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (outputs and parameters):
        return None
    seeds = [torch.randn_like(output) / output.numel() for output in outputs]
    causes: list[Cause | None] = [None] * len(parameters)

    def look(place: int, gradient: Tensor | None) -> Tensor | None:
        """Each gradient is dropped once it is checked, or there would be a second set of them."""
        if gradient is None:
            return None
        with unobserved():
            causes[place] = provenance.cause_of(gradient)
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    for place, parameter in enumerate(parameters):
        parameter.register_hook(partial(look, place))
    with provenance:
        torch.autograd.grad(outputs, parameters, seeds, allow_unused=True)
    return next(filter(None, reversed(causes)), None)


class _CallStack:
    """Knows which module is running, and which one made an autograd node.

    It keeps `room` bytes of their inputs alive, and those of a call that is blamed.
    """

    def __init__(self, room: int) -> None:
        self._open: list[ModuleCall] = []
        self._all: list[ModuleCall] = []
        self._room = self._room_to_blame = room
        self._random_state = torch.get_rng_state()

    def listen(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def current(self, blamed: bool) -> ModuleCall | None:
        call = self._open[-1] if self._open else None
        if call and blamed and not call.inputs.nbytes:
            with unobserved():
                inputs = HeldTensors([tensor for tensor in call.inputs.get() if tensor is not None])
            if inputs.nbytes <= self._room_to_blame:
                call.inputs, self._room_to_blame = inputs, self._room_to_blame - inputs.nbytes
        return call

    def of_running_node(self, blamed: bool) -> ModuleCall | None:
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        return next((c for c in reversed(self._all) if c.first_node <= number < c.end_node), None)

    def close(self) -> None:
        """The stand-in's hooks make a cycle, which only the collector frees."""
        self._open, self._all = [], []

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        with unobserved():
            inputs = HeldTensors(tensors_in((args, kwargs)))
            if not torch.equal(state := torch.get_rng_state(), self._random_state):
                self._random_state = state
        if inputs.nbytes > self._room:
            inputs.loosen()
        self._room -= inputs.nbytes
        number = torch.autograd._get_sequence_nr()
        self._open.append(ModuleCall(path, module, inputs, self._random_state, number))
        if torch._C._current_autograd_node() is None:  # Not a checkpoint's second run.
            self._all.append(self._open[-1])

    def _leave(self, *call: Any) -> None:
        self._open.pop().end_node = torch.autograd._get_sequence_nr()


@contextmanager
def _as_it_was(call: KeptCall) -> Iterator[None]:
    """The random state and precision of the call; afterwards, the job's own again."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(device.drawing_from(call.random_state, call.device_random_state))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.enable_grad())
        if call.autocast:
            stack.enter_context(torch.autocast(*call.autocast, cache_enabled=False))
        if model_calls.may_exist():
            uncompiled = model_calls.Uncompiled()
            uncompiled.begin()
            stack.callback(uncompiled.end)
        yield


class _Copies:
    """Copies of the job's modules and tensors. What does not fit is shared, read-only."""

    def __init__(self, provenance: Provenance, limits: Limits) -> None:
        self._provenance, self._limits, self._room = provenance, limits, limits.room // 2
        self._made: dict[int, Any] = {}

    def stand_in(self, module: nn.Module) -> nn.Module:
        module = model_calls.unwrap(module)
        if id(module) not in self._made:
            twin = self._made[id(module)] = object.__new__(type(module))
            self._limits.check()
            state = vars(twin)
            for key, value in vars(module).items():
                if "hook" in key and isinstance(value, dict):
                    # The script's hooks may log or count. Torch's own, which make weights, stay.
                    kept = (item for item in value.items() if _makes_weights(item[1]))
                    state[key] = OrderedDict(kept if key == "_forward_pre_hooks" else ())
                elif key != "_compiled_call_impl" and (
                    key != "forward" or isinstance(value, MethodType)
                ):
                    state[key] = self._copied(value, depth=0)
        return self._made[id(module)]

    def tensor(self, tensor: Tensor) -> Tensor:
        data, nbytes = tensor.detach(), tensor.numel() * tensor.itemsize
        if isinstance(tensor, nn.Parameter):
            self._provenance.protect(data)
            return nn.Parameter(data, tensor.requires_grad)
        if nbytes > max(self._room, _ALWAYS_COPIED_BYTES):
            self._provenance.protect(data)
            return data
        self._room -= nbytes
        return data.clone()

    def _copied(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module):
            return self.stand_in(value)
        if isinstance(value, Tensor):
            if id(value) not in self._made:
                self._made[id(value)] = self.tensor(value)
            return self._made[id(value)]
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.stand_in(value.__self__))
        if isinstance(value, np.ndarray) and value.nbytes > max(self._room, _ALWAYS_COPIED_BYTES):
            raise Refused(_NO_MEMORY)
        if isinstance(value, _STATEFUL):
            return copy.deepcopy(value)
        if type(value) not in _CONTAINERS or depth > 1:
            return value
        if isinstance(value, dict):
            return type(value)((key, self._copied(item, depth + 1)) for key, item in value.items())
        if isinstance(value, list):
            return [self._copied(item, depth + 1) for item in value]
        return copy.copy(value)


def _makes_weights(hook: object) -> bool:
    return isinstance(hook, WeightNorm | SpectralNorm) or "prune" in type(hook).__module__
