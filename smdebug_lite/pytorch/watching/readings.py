"""Small values from a device, read without waiting for it."""

from __future__ import annotations

import os
from typing import Any

from torch import Tensor

from smdebug_lite.core import environment
from smdebug_lite.pytorch.device import Late, drivers


class Reader:
    """Gives a CPU tensor's value at once, and a `Late` for another's."""

    def __init__(self) -> None:
        self.step = 0
        self.ever_late = False  # Until it is, every reading is a plain value.
        self.forced = bool(os.environ.get(environment.LATE_READS)) or "cpu" in drivers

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
