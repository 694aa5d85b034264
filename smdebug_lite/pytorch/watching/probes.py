"""Measuring gradients, weights and updates, where they lie and with few operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smdebug_lite.pytorch.internals import unobserved
from smdebug_lite.pytorch.watching.readings import Reader, is_ready, value_of

# An update's size is taken from at most this many evenly spread elements of each parameter.
SAMPLE_SIZE = 1 << 13

_LARGE = 1 << 16
_CHUNK = 1 << 18
_HALVES = (torch.float16, torch.bfloat16)


def is_measurable(tensor: Tensor) -> bool:
    """False for a tensor that is sharded or has no values yet."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's Euclidean norm, in float32 or better, on the first one's device."""
    first = tensors[0]
    alike = all(t.dtype is first.dtype and not t.is_sparse for t in tensors)
    if alike and first.is_cpu and first.dtype is torch.float32:
        if all(t.is_cpu and t.numel() <= _LARGE for t in tensors):
            return torch.stack(torch._foreach_norm(list(tensors)))
    elif alike and all(t.device == first.device for t in tensors) and not first.is_cpu:
        dtype = torch.float32 if first.dtype in _HALVES else None
        return torch.stack(torch._foreach_norm(list(tensors), 2, dtype))
    return torch.stack([_norm(tensor).to(first.device, torch.float32) for tensor in tensors])


def _norm(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.is_cpu and tensor.numel() > _LARGE and tensor.is_floating_point():
        # On a CPU, `norm` is slower than this, and loses digits on a large tensor.
        chunks = (chunk.float() for chunk in tensor.reshape(-1).split(_CHUNK))
        return torch.stack([torch.dot(chunk, chunk) for chunk in chunks]).sum().sqrt()
    exact = tensor.is_complex() or tensor.dtype is torch.float64
    return torch.linalg.vector_norm(tensor if exact else tensor.float())


@dataclass(slots=True)
class GradientNorms:
    """The norms of those parameters that have a gradient, by their places."""

    places: list[int]
    reading: Any

    @classmethod
    def measure(cls, parameters: list[Tensor], scale: Any, reader: Reader) -> GradientNorms:
        """`scale` is the loss scale that the gradients still carry, or None."""
        places, gradients = [], []
        for place, parameter in enumerate(parameters):
            gradient = parameter.grad
            if gradient is not None and (type(gradient) is Tensor or is_measurable(gradient)):
                places.append(place)
                gradients.append(gradient.detach() if gradient.requires_grad else gradient)
        if not gradients:
            return cls([], [])
        values = norms(gradients)
        return cls(places, reader.read(values if scale is None else values / scale))

    def by_place(self) -> dict[int, float]:
        """Waits for them. One that is not finite is infinite."""
        values = (n if n == n else math.inf for n in value_of(self.reading))
        return dict(zip(self.places, values, strict=True))

    def total(self, among: frozenset[int] | None = None) -> float:
        """The global norm, of all or of some."""
        values = value_of(self.reading)
        if among is not None and not among.issuperset(self.places):
            values = [n for place, n in zip(self.places, values, strict=True) if place in among]
        norm = math.hypot(*values) if values else math.nan
        return math.inf if values and norm != norm else norm


class UpdateProbe:
    """The weights' norms before an update, and the size of that update."""

    def __init__(self, parameters: list[Tensor], reader: Reader) -> None:
        self._reader = reader
        self._trainable = [parameter.requires_grad for parameter in parameters]
        self._places = [n for n, p in enumerate(parameters) if is_measurable(p) and p.numel()]
        weights = [parameters[place].detach() for place in self._places]
        self._shares = [1 / _stride(weight) for weight in weights]
        self._weights: Any = []
        self._updates: Any = []
        self._sampled_gradients: Any = []
        self._before: list[Tensor] = []
        if weights:
            with unobserved():
                self._weights = reader.read(norms(weights))
                self._before = [_sample(weight).clone() for weight in weights]
                self._sampled_gradients = self._read_sampled_gradients(parameters)

    def after_update(self, parameters: list[Tensor]) -> None:
        """Compare the weights with what they were."""
        before, self._before = self._before, []
        if before:
            with unobserved():
                after = [_sample(parameters[place].detach()) for place in self._places]
                if all(a.shape == b.shape for a, b in zip(after, before, strict=True)):
                    after = [a.to(b) for a, b in zip(after, before, strict=True)]
                    torch._foreach_sub_(before, after)
                    self._updates = self._reader.read(norms(before))

    def is_ready(self) -> bool:
        """Whether `table` would return at once."""
        return is_ready(self._updates) and is_ready(self._weights)

    def table(
        self, gradients: dict[int, float], updated: frozenset[int], held: frozenset[int]
    ) -> np.ndarray:
        """A row of `ParameterVitals` for each parameter."""
        table = np.full((len(self._trainable), 5), np.nan, np.float32)
        with np.errstate(all="ignore"):
            table[list(gradients), 0] = list(gradients.values())
            weights = np.array(value_of(self._weights))
            table[self._places, 1] = np.where(np.isnan(weights), np.inf, weights)
            if updates := value_of(self._updates):
                sizes = np.array(updates) / np.sqrt(self._shares)
                ratios = np.where(sizes == 0, 0, sizes / weights)
                # A sample that no gradient reached, as in an embedding, says nothing of the rest.
                ratios[(sizes == 0) & (np.array(value_of(self._sampled_gradients)) == 0)] = np.nan
                table[self._places, 2] = ratios
        table[:, 3], table[:, 4] = self._trainable, 0
        table[list(held), 4] = np.nan
        table[list(updated), 4] = 1
        return table

    def _read_sampled_gradients(self, parameters: list[Tensor]) -> Any:
        if all(share == 1 for share in self._shares):
            return self._shares
        one, samples = torch.ones(1), []
        for place, share in zip(self._places, self._shares, strict=True):
            gradient = parameters[place].grad if share < 1 else None
            if gradient is None:
                samples.append(one.to(parameters[place].device))
            else:
                samples.append(one * 0 if gradient.is_sparse else _sample(gradient.detach()))
        return self._reader.read(norms(samples))


def _stride(tensor: Tensor) -> int:
    stride = -(-tensor.numel() // SAMPLE_SIZE)
    while math.gcd(stride, tensor.shape[-1] if tensor.ndim else 1) > 1:  # Reach every column.
        stride += 1
    return stride


def _sample(tensor: Tensor) -> Tensor:
    return tensor if tensor.numel() <= SAMPLE_SIZE else tensor.reshape(-1)[:: _stride(tensor)]
