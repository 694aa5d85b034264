"""Small values from a device, read without waiting for it."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from smdebug_lite.core import environment

# How many steps a reading takes to arrive when lateness is forced.
_FORCED_STEPS = 2


class Late:
    """A value on its way from a device. `get` waits for that value alone."""

    __slots__ = ("_event", "_reader", "_step", "_tensor")

    def __init__(self, tensor: Tensor, reader: Reader) -> None:
        self._reader, self._step, self._event = reader, reader.step, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)  # Into pinned memory.
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(tensor.device))
        else:
            self._tensor = tensor.clone()

    def is_ready(self) -> bool:
        """Whether `get` would return at once."""
        if self._event is not None:
            return self._event.query()
        return self._reader.step >= self._step + _FORCED_STEPS

    def get(self) -> Any:
        """The value, as a number or a list."""
        if self._event is not None:
            self._event.synchronize()
        return self._tensor.tolist()


class Reader:
    """Gives a CPU tensor's value at once, and a `Late` for another's."""

    def __init__(self) -> None:
        self.step = 0
        self.ever_late = False  # Until it is, every reading is a plain value.
        self.forced = bool(os.environ.get(environment.LATE_READS))

    def is_prompt(self, tensor: Tensor) -> bool:
        """Whether its value can be had at once."""
        return tensor.is_cpu and not self.forced

    def read(self, tensor: Tensor) -> Any:
        """A number, a list, or a Late."""
        if tensor.is_cpu and not self.forced:
            return tensor.tolist()
        self.ever_late = True
        return Late(tensor.detach(), self)

    def number(self, tensor: Tensor) -> Any:
        """As `read`, for a tensor with one element."""
        if tensor.is_cpu and not self.forced:
            return tensor.item()
        return self.read(tensor.detach().reshape(()))


def is_ready(reading: Any) -> bool:
    """Whether `value_of` would return at once."""
    return type(reading) is not Late or reading.is_ready()


def value_of(reading: Any) -> Any:
    """What `Reader.read` was asked for."""
    return reading.get() if type(reading) is Late else reading
