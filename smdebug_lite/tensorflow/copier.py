"""Taking a tensor or a variable as it is now, on either of Keras' backends."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from smdebug_lite.capture.copier import Copier
from smdebug_lite.core.records import Copy, Deferred, Keep
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.storage.background import Background
from smdebug_lite.storage.events import storable
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.values import Entries

# A sparse input may span a feature space that no memory holds.
_MAX_DENSE_ELEMENTS = 1 << 30


class TensorFlowCopier(Copier):
    """Copies dense and sparse tensors, variables and strings."""

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._torch_copier: Copier | None = None

    def copy(self, value: Any, keep: Keep) -> Copy:
        if isinstance(value, np.ndarray | float):
            return super().copy(value, keep)
        # The writer could be given a variable's very tensor, but while that is held TensorFlow
        # copies the variable before an update, into fresh memory. A copy into the ring is cheaper.
        value = values.read(value)
        if values.is_torch(value):
            return self._copy_torch(value, keep)
        tf = sys.modules.get("tensorflow")
        dense = values.plain(value)
        if dense is None:
            raise SMDebugTypeError(f"this {type(value).__name__} has no dense form")
        if isinstance(dense, Entries):
            return _copy_entries(dense, keep)
        if tf is not None and isinstance(dense, tf.Tensor):
            if not (keep.raw or keep.reductions):
                return "", tuple(dense.shape), None
            dense = values.on_host(dense)  # One on a device is fetched now, and not held there.
        return super().copy(dense, keep)

    def _copy_torch(self, tensor: Any, keep: Keep) -> Copy:
        if self._torch_copier is None:
            from smdebug_lite.torch_runtime.copier import TorchCopier

            self._torch_copier = TorchCopier(self._background)
        return self._torch_copier.copy(tensor, keep)


def _copy_entries(entries: Entries, keep: Keep) -> Copy:
    """Copy the entries alone. The writer makes the dense array, one at a time."""
    shape = tuple(np.asarray(entries.shape).tolist())
    if not (keep.raw or keep.reductions):
        return "", shape, None
    indices, items = np.array(entries.indices), storable(entries.values).copy()
    if indices.ndim > 1 and math.prod(shape) > _MAX_DENSE_ELEMENTS:
        raise SMDebugTypeError(f"a sparse tensor of shape {shape} is too large to save dense")

    def load() -> np.ndarray:
        dense = np.zeros(shape, items.dtype)
        with np.errstate(all="ignore"):
            np.add.at(dense, tuple(indices.T) if indices.ndim > 1 else indices, items)
        return dense

    return "", shape, Deferred(load, nbytes=indices.nbytes + items.nbytes)
