"""Taking a torch tensor as it is now: one copy, or reductions where it lies.

Copies from a GPU go into pinned memory asynchronously, in the order of the current stream, and it
is the writer's thread that waits for them. Only for a sparse tensor, or one that is larger than the
writer's buffer, does the training thread wait.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import sys
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smdebug_lite.capture.copier import Block, Copier
from smdebug_lite.core.records import Copy, Deferred, Keep, as_array
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.pytorch import reductions, sharding
from smdebug_lite.pytorch.internals import unobserved
from smdebug_lite.storage.background import Background
from smdebug_lite.storage.events import DTYPE_CODES, SMALL_BYTES
from smdebug_lite.storage.ring import Lease

_DTYPES = {getattr(torch, name): name for name in (*DTYPE_CODES, "bfloat16")}
_REAL_DTYPES = {dtype: name for dtype, name in _DTYPES.items() if not dtype.is_complex}
_PLAIN_TYPES = (Tensor, nn.Parameter)
_STRIDED = torch.strided
_CAPTURE_MODE_RELAXED = 2


class TorchCopier(Copier):
    """Copies tensors of any dtype, layout and device."""

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._pinned = False

    def block_of(self, value: Any) -> Block | None:
        if type(value) in _PLAIN_TYPES:
            return None
        if isinstance(value, Block):
            return value
        return sharding.block_of(value) if sharding.is_distributed(value) else None

    def copy(self, value: Any, keep: Keep) -> Copy:
        if type(value) in _PLAIN_TYPES and keep.raw and (small := _small_copy(value)):
            return small
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            value = torch.stack([item.detach() for item in value])
        if not isinstance(value, Tensor):
            return super().copy(value, keep)
        if not (keep.raw or keep.reductions):
            return "", tuple(value.shape), None
        if sharding.block_count(value) == 1:  # A DTensor that every rank holds whole.
            value = sharding.local(value)
        _check_readable(value)
        with unobserved():
            tensor = _with_storable_dtype(value.detach())
            if tensor.layout is not _STRIDED:
                return self._copy_sparse(tensor)
            reducible = not keep.raw and reductions.can_reduce(tensor, keep.reductions)
            data = self._reduce(tensor, keep) if reducible else None
            return _DTYPES[tensor.dtype], tuple(tensor.shape), data or self._copy_dense(tensor)

    def _reduce(self, tensor: Tensor, keep: Keep) -> Deferred | None:
        if tensor.is_cpu:
            values = reductions.reduce_on_cpu(tensor, keep.reductions)
            return None if values is None else Deferred(values.copy, reduced=True)
        if not tensor.is_cuda:  # Other devices may lack float64.
            return None
        table = self._copy_dense(reductions.partials_on_device(tensor, keep.reductions))
        count = tensor.numel()

        def load() -> list[np.ndarray]:
            return reductions.combine_from_device(table.load(), count, keep.reductions)

        return dataclasses.replace(table, load=load, reduced=True)

    def _copy_dense(self, tensor: Tensor) -> Deferred:
        dtype, shape = _DTYPES[tensor.dtype], tuple(tensor.shape)
        if not tensor.numel():
            return Deferred(partial(as_array, b"", dtype, shape))
        if tensor.is_cuda and not self._pinned:
            self._pinned = True
            ring = self._background.ring
            pinned = torch.empty(ring.capacity, dtype=torch.uint8, device="cpu", pin_memory=True)
            ring.use(pinned.numpy())
        lease = self._reserve(tensor.nbytes)
        try:
            target = torch.from_numpy(lease.memory).view(tensor.dtype).view(shape)
            target.copy_(tensor.resolve_conj().resolve_neg(), non_blocking=tensor.is_cuda)
            arrived = None
            if tensor.is_cuda:
                arrived = torch.cuda.Event(blocking=True)
                arrived.record(torch.cuda.current_stream(tensor.device))
        except BaseException:
            lease.release()
            raise
        load = partial(_load, lease, arrived, dtype, shape)
        return Deferred(load, partial(_release, lease, arrived), self._weight(lease))

    def _copy_sparse(self, tensor: Tensor) -> Copy:
        """Copy the entries alone. The writer makes the dense array, one at a time."""
        entries = (tensor.to_dense() if tensor.is_mkldnn else tensor).to_sparse().coalesce()
        if entries.dtype is torch.bfloat16:
            entries = entries.float()
        indices = entries.indices().to("cpu", copy=True).numpy()
        values = entries.values().to("cpu", copy=True).numpy()
        shape = tuple(tensor.shape)

        def load() -> np.ndarray:
            dense = np.zeros(shape, values.dtype)
            dense[tuple(indices)] = values
            return dense

        return _DTYPES[entries.dtype], shape, Deferred(load, nbytes=indices.nbytes + values.nbytes)


def _small_copy(tensor: Tensor) -> Copy | None:
    """A small, ordinary CPU tensor's bytes, without a torch operation; None for any other.

    `numpy()` is no alternative: it would leave the user's tensor unable to resize.
    """
    try:
        dtype, nbytes = _REAL_DTYPES[tensor.dtype], tensor.nbytes
        if 0 < nbytes <= SMALL_BYTES and tensor.is_cpu and tensor.is_contiguous():
            address = tensor.data_ptr()
            # A freed storage lies at address 0. Of the views that are negated lazily, only those
            # of one element are contiguous, and asking costs a turn of the GIL.
            if address > tensor.storage_offset() * 8 and (nbytes > 8 or not tensor.is_neg()):
                return dtype, tuple(tensor.shape), _bytes_type(nbytes).from_address(address).raw
    except (RuntimeError, KeyError):  # Sparse and other tensors that have no plain bytes.
        pass
    return None


@lru_cache(maxsize=1024)
def _bytes_type(nbytes: int) -> Any:
    return ctypes.c_char * nbytes


def _check_readable(tensor: Tensor) -> None:
    """Refuse what has no values of its own. Reading a freed storage would crash the process."""
    kind = None
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
    elif tensor.is_meta or tensor.is_nested:
        kind = "meta tensor" if tensor.is_meta else "nested tensor"
    elif tensor.layout is _STRIDED and tensor.numel() and not tensor.untyped_storage().nbytes():
        kind = "tensor whose storage is freed"
    elif tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        kind = "tensor inside a CUDA graph's capture"
    if kind:
        raise SMDebugTypeError(f"a {kind} cannot be read")


def _with_storable_dtype(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.dtype in _DTYPES:
        return tensor
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)


@cache
def _driver() -> Any:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _wait(event: Any) -> None:
    """In CUDA's default mode, a wait in any thread breaks a graph that the job is capturing."""
    exchange = getattr(_driver(), "cuThreadExchangeStreamCaptureMode", lambda mode: None)
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    exchange(mode)
    try:
        event.synchronize()
    finally:
        exchange(mode)


def _load(lease: Lease, arrived: Any, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if arrived is not None:
        _wait(arrived)
    return as_array(lease.memory, dtype, shape)


def _release(lease: Lease, arrived: Any) -> None:
    try:
        if arrived is not None:  # A dropped tensor's copy may still be on its way into the lease.
            _wait(arrived)
    finally:
        lease.release()
