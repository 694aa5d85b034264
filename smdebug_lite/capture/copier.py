"""Taking a value as it is now, for the writer to finish later. This one knows NumPy alone."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.core.records import Copy, Deferred, Keep
from smdebug_lite.core.reductions import Shard
from smdebug_lite.storage.background import Background, Lease
from smdebug_lite.storage.events import SMALL_BYTES, storable


class WriterStalled(Exception):
    """There is no room for a copy, and waiting has not made any."""


class Block(NamedTuple):
    """What this worker holds of a tensor that is spread over several."""

    value: Any
    shard: Shard | None  # None if that is all of it.
    is_first: bool  # Among the workers that hold the same.


@cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # Which NumPy works out anew, slowly, each time.


class Copier:
    """Adapters extend this for their framework's tensors, and leave other values to it."""

    def __init__(self, background: Background) -> None:
        self._background = background

    def block_of(self, value: Any) -> Block | None:
        """None for a value that is not spread over workers."""
        return None

    def copy(self, value: Any, keep: Keep) -> Copy:
        """Take what `keep` needs of `value`, which its owner may overwrite afterwards."""
        array = storable(value)
        dtype, shape = _dtype_name(array.dtype), array.shape
        if not (keep.raw or keep.reductions):
            return dtype, shape, None
        if array.dtype.kind not in "biufc":
            return dtype, shape, Deferred(array.copy().view, nbytes=array.nbytes)
        if array.nbytes <= SMALL_BYTES:
            return dtype, shape, array.tobytes()
        lease = self._reserve(array.nbytes)
        try:
            copied = lease.memory.view(array.dtype).reshape(shape)
            np.copyto(copied, array)
        except BaseException:
            lease.release()
            raise
        return dtype, shape, Deferred(copied.view, lease.release, self._weight(lease))

    def _reserve(self, nbytes: int) -> Lease:
        lease = self._background.reserve(nbytes)
        if lease is None:
            raise WriterStalled
        return lease

    @staticmethod
    def _weight(lease: Lease) -> int:
        """The memory that a lease holds outside the ring."""
        return 0 if lease.end else lease.memory.nbytes
