"""Running a kept call again, with every operation checked, and without a trace in the job.

The call runs on a stand-in for the model. That shares the weights' memory, and has its own buffers,
gradients and attributes, so there is nothing to restore but the random state.
"""

from __future__ import annotations

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree

from smdebug_lite.pytorch import compiled, sharding
from smdebug_lite.pytorch.activations import tensors_in
from smdebug_lite.pytorch.watching.kept import KeptCall
from smdebug_lite.pytorch.watching.provenance import BATCH, STATE, Cause, Provenance, has_peers

_PLAIN = (Tensor, np.ndarray, np.generic, int, float, complex, str, bytes, type(None), Enum, slice)
_PLAIN_TORCH = (torch.dtype, torch.device, torch.Size)
_STATEFUL = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.ndarray)
_CONTAINERS = (list, dict, set, OrderedDict, deque)
_PARALLEL = ("torch.nn.parallel.distributed", "torch.distributed", "deepspeed", "megatron")


@dataclass
class ModuleCall:
    """A module's call within the replay, with the autograd nodes that it made."""

    path: str
    module: nn.Module
    inputs: list[Tensor]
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
    module = call.module()
    if module is None or any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()):
        return "the model is gone, or is TorchScript"
    given = (*module.parameters(), *call.tensors)
    if sharding.fsdp_parameters(module.modules()) or any(map(sharding.is_distributed, given)):
        return "its parameters are sharded"
    # These hold state that the ranks share. Any other collective is stopped as the replay meets it.
    if has_peers() and any(map(_is_parallel, module.modules())):
        return "the model may call collectives"
    if not call.is_unchanged():
        return "its inputs were overwritten"
    for leaf in _pytree.tree_leaves((call.args, call.kwargs)):
        if not isinstance(leaf, _PLAIN + _PLAIN_TORCH):
            return f"it was given a {type(leaf).__name__}, which a second call might change"
    return None


def replay(call: KeptCall, backward: bool) -> Outcome:
    """Run the forward pass; and, if that is finite and `backward` is set, a backward pass too."""
    original = call.module()
    assert original is not None
    with _as_it_was(call):
        model = _stand_in(original, {})
        args, kwargs = _pytree.tree_map_only(Tensor, Tensor.clone, (call.args, call.kwargs))
        calls = _CallStack(model)
        provenance = Provenance(calls.current)
        for number, tensor in enumerate(tensors_in((args, kwargs))):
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
    with provenance:
        gradients = torch.autograd.grad(outputs, parameters, seeds, allow_unused=True)
    causes = (provenance.cause_of(g) for g in reversed(gradients) if g is not None)
    return next(filter(None, causes), None)


class _CallStack:
    """Knows which module is running, and which one made an autograd node."""

    def __init__(self, model: nn.Module) -> None:
        self._open: list[ModuleCall] = []
        self._all: list[ModuleCall] = []
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def current(self) -> ModuleCall | None:
        return self._open[-1] if self._open else None

    def of_running_node(self) -> ModuleCall | None:
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        return next((c for c in reversed(self._all) if c.first_node <= number < c.end_node), None)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs, number = tensors_in((args, kwargs)), torch.autograd._get_sequence_nr()
        self._open.append(ModuleCall(path, module, inputs, torch.get_rng_state(), number))
        if torch._C._current_autograd_node() is None:  # Not a checkpoint's second run.
            self._all.append(self._open[-1])

    def _leave(self, *call: Any) -> None:
        self._open.pop().end_node = torch.autograd._get_sequence_nr()


@contextmanager
def _as_it_was(call: KeptCall) -> Iterator[None]:
    """The random state and precision of the call; afterwards, the job's own again."""
    devices = [call.device_random_state[0]] if call.device_random_state else []
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.enable_grad())
        if call.autocast:
            stack.enter_context(torch.autocast(*call.autocast, cache_enabled=False))
        if compiled.may_exist():
            uncompiled = compiled.Uncompiled()
            uncompiled.begin()
            stack.callback(uncompiled.end)
        torch.set_rng_state(call.random_state)
        if call.device_random_state:
            torch.cuda.set_rng_state(call.device_random_state[1], devices[0])
        yield


def _stand_in(module: nn.Module, made: dict[int, Any]) -> nn.Module:
    module = compiled.unwrap(module)
    if id(module) not in made:
        twin = made[id(module)] = object.__new__(type(module))
        state = vars(twin)
        for key, value in vars(module).items():
            if "hook" in key and isinstance(value, dict):
                # The script's hooks may log or count. Only torch's own, which make weights, stay.
                kept = (item for item in value.items() if _makes_weights(item[1]))
                state[key] = OrderedDict(kept if key == "_forward_pre_hooks" else ())
            elif key != "_compiled_call_impl" and (
                key != "forward" or isinstance(value, MethodType)
            ):
                state[key] = _copied(value, made, depth=0)
    return made[id(module)]


def _makes_weights(hook: object) -> bool:
    return isinstance(hook, WeightNorm | SpectralNorm) or "prune" in type(hook).__module__


def _copied(value: Any, made: dict[int, Any], depth: int) -> Any:
    if isinstance(value, nn.Module):
        return _stand_in(value, made)
    if isinstance(value, Tensor):
        if id(value) not in made:
            shared = isinstance(value, nn.Parameter)
            data = value.detach()
            made[id(value)] = nn.Parameter(data, value.requires_grad) if shared else data.clone()
        return made[id(value)]
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _stand_in(value.__self__, made))
    if isinstance(value, _STATEFUL):
        return copy.deepcopy(value)
    if type(value) not in _CONTAINERS or depth > 1:
        return value
    if isinstance(value, dict):
        return type(value)((key, _copied(item, made, depth + 1)) for key, item in value.items())
    if isinstance(value, list):
        return [_copied(item, made, depth + 1) for item in value]
    return copy.copy(value)
