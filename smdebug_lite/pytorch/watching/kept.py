"""The calls of a step, kept by reference so that they can be saved or run again."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from smdebug_lite.pytorch import sharding
from smdebug_lite.pytorch.activations import tensors_in
from smdebug_lite.pytorch.internals import is_any_autocast_on

# Of a step's earlier calls, no more than this is kept alive.
_MAX_CALLS = 64
_MAX_BYTES = 64 << 20

_LIBRARIES = ("torch", "smdebug_lite")
_FRAMES_SEARCHED = 3


@dataclass(slots=True, eq=False)
class KeptCall:
    """A call with what it takes to repeat it."""

    name: str
    module: weakref.ref[nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    versions: list[int]
    random_state: Tensor
    device_random_state: tuple[torch.device, Tensor] | None
    autocast: tuple[str, torch.dtype] | None

    def is_unchanged(self) -> bool:
        """Whether its inputs are as they were."""
        return self.versions == [_version(tensor) for tensor in self.tensors]


class KeptCalls:
    """A step's latest calls."""

    def __init__(self) -> None:
        self.calls: list[KeptCall] = []

    def add(
        self, name: str, module: weakref.ref[nn.Module], args: Any, kwargs: Any, gpu: Any
    ) -> None:
        """Keep a call that is about to run. `gpu` is the device whose random state counts too."""
        tensors, versions, in_graph = tensors_in((args, kwargs) if kwargs else args), [], False
        for tensor in tensors:
            versions.append(_version(tensor))
            in_graph |= tensor.requires_grad
        if in_graph:  # Keep no graph alive.
            args, kwargs = _pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            tensors = tensors_in((args, kwargs))
        autocast = None
        if is_any_autocast_on() and torch.is_autocast_enabled(kind := "cuda" if gpu else "cpu"):
            autocast = kind, torch.get_autocast_dtype(kind)
        on_device = gpu and (gpu, torch.cuda.get_rng_state(gpu))
        state = torch.default_generator.get_state()
        calls = self.calls
        calls.append(
            KeptCall(name, module, args, kwargs, tensors, versions, state, on_device, autocast)
        )
        if len(calls) > 1:
            nbytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
            del calls[: -min(_MAX_CALLS, max(1, _MAX_BYTES // max(nbytes, 1)))]

    def shapes(self) -> list[list[int]]:
        """Those of the latest call's inputs."""
        tensors = self.calls[-1].tensors if self.calls else []
        return [list(tensor.shape) for tensor in tensors if not tensor.is_nested]

    def batch(self, call: KeptCall | None = None, with_locals: bool = True) -> dict[str, Tensor]:
        """The inputs of one call or of all, and the script's other tensors of the same length.

        Labels never pass through the model, so they are looked for among the variables of the
        functions that are running.
        """
        tensors = [t for c in ([call] if call else self.calls) for t in c.tensors]
        tensors = [own for own in map(sharding.if_local, tensors) if own is not None]
        batch = {f"batch/input_{number}": tensor for number, tensor in enumerate(tensors)}
        if with_locals and self.calls and self.calls[-1].tensors and call in (None, self.calls[-1]):
            first = self.calls[-1].tensors[0]
            for name, tensor in _variables(sys._getframe()):
                alike = tensor.ndim and first.ndim and len(tensor) == len(first)
                if alike and not any(tensor is known for known in batch.values()):
                    batch.setdefault(f"batch/{name}", tensor)
        return batch


def _version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return 0


def _variables(frame: FrameType | None) -> list[tuple[str, Tensor]]:
    found, searched = [], 0
    while frame is not None and searched < _FRAMES_SEARCHED:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            searched += 1
            for name, value in list(frame.f_locals.items()):
                if type(value) is Tensor and not (value.requires_grad or value.is_nested):
                    found.append((name, value))
        frame = frame.f_back
    return found
