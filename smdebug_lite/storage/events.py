"""One tensor as one sealed record, and back.

protobuf would copy a large tensor several times with the GIL held. So the encoder writes the
message's head by hand and puts the raw bytes after it; the decoder cuts them out before parsing.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from google_crc32c import extend

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId, as_array
from smdebug_lite.exceptions import DamagedRecord, SMDebugTypeError
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.proto import cut_out, field, field_head, parse_event, varint
from smdebug_lite.storage.store import Buffer

# TensorFlow's DataType numbers. As in smdebug, text leaves the field unset.
DTYPE_CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()} | {14: "bfloat16"}
_TEXT_CODES = (0, 7)

# Below this, copying a record costs less than avoiding the copy.
SMALL_BYTES = 1 << 16

# A large tensor is checksummed and written in turns of this size, while it is in the cache.
_TURN_BYTES = 1 << 20

_PADDED_CHARACTERS = 1 << 24

_CONTENT_PATH = (5, 1, 8, 4)  # Event.summary, .value, .tensor, .tensor_content


def storable(value: Any) -> np.ndarray:
    """`value` as an array that a record can hold. As in smdebug, a bare number gets shape (1,)."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SMDebugTypeError(
            f"Cannot make one array of this {type(value).__name__}: {error}"
        ) from None
    if array.ndim == 0 and isinstance(value, int | float | complex | str | bytes | np.generic):
        array = array.reshape(1)
    if array.dtype.name in DTYPE_CODES:
        return array.astype(array.dtype.name, copy=False)  # Into this machine's byte order.
    if array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    if array.dtype.kind in "USOT" and all(isinstance(item, str | bytes) for item in array.flat):
        return array
    raise SMDebugTypeError(
        f"Cannot save a {type(value).__name__} of dtype {array.dtype}. "
        "Give a tensor, an array, a number, a string, or a list of numbers or of strings."
    )


def _tensor_fields(code: int, shape: tuple[int, ...]) -> bytes:
    dims = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    return (b"\x08" + varint(code) if code else b"") + field(2, dims)


@lru_cache(maxsize=1 << 16)
def _fixed_parts(
    name: str, code: int, shape: tuple[int, ...], nbytes: int, step_bytes: int, mode_bytes: int
) -> tuple[bytes, bytes, bytes]:
    """The parts of a record that stay the same from step to step: header, lengths, tensor head."""
    tensor = _tensor_fields(code, shape) + (field_head(4, nbytes) if code else b"")
    tail = field(1, name.encode(errors="replace")) + field_head(8, len(tensor) + nbytes) + tensor
    value_length = mode_bytes + len(tail) + nbytes
    value = field_head(1, value_length)
    lengths = field_head(5, len(value) + value_length) + value
    header = tfrecord.header(step_bytes + len(lengths) + value_length + tfrecord.SEAL_BYTES)
    return header, lengths, tail


class TensorEncoder:
    """Encodes the records of one step."""

    def __init__(self, at: StepId, wall_time: float) -> None:
        self._step = struct.pack("<Bd", 0x09, wall_time) + b"\x10" + varint(at.step)
        plugins = ((b"mode_step", at.mode_step), (b"mode", at.mode.value))
        self._mode = field(
            9, b"".join(field(1, field(1, key) + field(2, b"%d" % n)) for key, n in plugins)
        )

    def small(self, name: str, code: int, shape: tuple[int, ...], content: bytes) -> bytes:
        """A whole record."""
        step, mode = self._step, self._mode
        header, lengths, tail = _fixed_parts(name, code, shape, len(content), len(step), len(mode))
        body = b"".join((step, lengths, mode, tail, content, tfrecord.SEAL_TAG))
        return b"".join((header, body, tfrecord.seal(extend(0, body))))

    def parts(self, name: str, array: np.ndarray) -> Iterator[Buffer]:
        """A record in parts that share the array's memory. `array` comes from `storable`."""
        code = DTYPE_CODES.get(array.dtype.name)
        if code is None:
            texts = (t.encode(errors="replace") if isinstance(t, str) else t for t in array.flat)
            yield self.small(name, 0, array.shape, b"".join(field(8, bytes(t)) for t in texts))
            return
        step, mode = self._step, self._mode
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        header, lengths, tail = _fixed_parts(
            name, code, array.shape, len(content), len(step), len(mode)
        )
        head = b"".join((step, lengths, mode, tail))
        crc = extend(0, head)
        yield header + head
        for start in range(0, len(content), _TURN_BYTES):
            turn = content[start : start + _TURN_BYTES]
            crc = extend(crc, turn)
            yield turn
        yield tfrecord.SEAL_TAG + tfrecord.seal(extend(crc, tfrecord.SEAL_TAG))


def decode_event(payload: bytes | np.ndarray) -> tuple[Any, memoryview | None]:
    """The Event in a payload and, if that is a large array, its tensor's content apart from it."""
    if isinstance(payload, bytes):
        return parse_event(payload), None
    rest, content = cut_out(payload.data, _CONTENT_PATH)
    return parse_event(rest), content


def decode_tensor(tensor: Any, content: memoryview | None = None) -> np.ndarray:
    """A Tensor message as a writable array. Text comes back as str, or as bytes if not UTF-8."""
    shape = tuple([dim.size for dim in tensor.tensor_shape.dim])
    try:
        if min(shape, default=0) < 0:
            raise ValueError
        if tensor.dtype in _TEXT_CODES:
            return _decode_text(list(tensor.string_val)).reshape(shape)
        data: Any = bytearray(tensor.tensor_content) if content is None else content
        array = as_array(data, _DTYPE_NAMES[tensor.dtype], shape)
    except KeyError:
        raise DamagedRecord(f"its dtype, number {tensor.dtype}, is unknown") from None
    except ValueError:
        raise DamagedRecord(f"its content does not fit its shape {shape}") from None
    return array if content is None or array.flags.aligned else array.copy()


def _decode_text(items: list[bytes]) -> np.ndarray:
    try:
        texts = [item.decode() for item in items]
    except UnicodeDecodeError:
        return np.array(items, dtype=object)
    # NumPy's own text type drops trailing NULs, and pads every item to the longest one's width.
    padded = len(texts) * max(map(len, texts), default=0)
    fits = padded <= _PADDED_CHARACTERS and not any(text.endswith("\0") for text in texts)
    return np.array(texts, dtype=str if fits else object)


def decode_step(event: Any, value: Any) -> StepId:
    """The step that a summary value says it belongs to."""
    plugins = {plugin.plugin_name: plugin.content for plugin in value.metadata.plugin_data}
    try:
        mode = ModeKeys(int(plugins.get("mode", ModeKeys.GLOBAL.value)))
        return StepId(event.step, mode, int(plugins.get("mode_step", event.step)))
    except ValueError:
        raise DamagedRecord("its mode or mode step is unreadable") from None
