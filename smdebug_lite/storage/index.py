"""A step's index file: where each of one worker's records lies.

smdebug reads `meta`, `tensor_payload` and `shape_payload`, and ignores what docs/format.md adds.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any

from google_crc32c import extend

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.reductions import Shard
from smdebug_lite.core.version import FORMAT_VERSION
from smdebug_lite.exceptions import DamagedRecord, SMDebugNotImplementedError

# A record's offset and length in its event file, framing included.
Extent = tuple[int, int]

# The last key holds the CRC32C of all bytes before it.
_CHECKSUM = b', "crc32c": "%08x"}'
_CHECKSUM_KEY, _CHECKSUM_BYTES = b', "crc32c": "', len(_CHECKSUM % 0)
_HEAD = re.compile(rb'\{"meta": \{.*?\}(?=, "(?:shape|tensor)_payload": )')

_quoted = lru_cache(maxsize=1 << 16)(json.dumps)
_name_of = itemgetter("tensorname")
_extent_of = itemgetter("start_idx", "length")


@dataclass(slots=True)
class StepIndex:
    """The content of one index file. Of repeated names, the last counts."""

    at: StepId
    event_file: str | None = None
    time_us: int | None = None
    format_version: int = FORMAT_VERSION
    records: dict[str, Extent] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Tensors too large for one record: the shape, and the flat pieces in order.
    pieces: dict[str, tuple[tuple[int, ...], list[Extent]]] = field(default_factory=dict)
    # Where this worker's block of a tensor lies in the whole. An empty block has no records.
    shards: dict[str, Shard] = field(default_factory=dict)
    # Records that repeat a value of a series, for readers that do not know series.
    mirrors: list[str] = field(default_factory=list)
    # The step was not due, and has a file only for its mirrors.
    mirrors_only: bool = False
    # Tensors that hold the job's data and were captured unasked. They are uploaded on request only.
    private: list[str] = field(default_factory=list)
    # Facts about the step, such as "gradient_overflow".
    marks: list[str] = field(default_factory=list)

    def encode(self) -> bytes:
        """The file's bytes."""
        meta: dict[str, Any] = {"mode": self.at.mode.name, "mode_step": self.at.mode_step}
        optional = {
            "event_file_name": self.event_file,
            "format_version": self.format_version,
            "time_us": self.time_us,
            "mirrors": self.mirrors,
            "mirrors_only": self.mirrors_only,
            "private": self.private,
            "marks": self.marks,
        }
        meta.update((key, value) for key, value in optional.items() if value)
        rest: dict[str, Any] = {
            "meta": meta,
            "shape_payload": [
                {"tensorname": name, "originalname": name, "shape": shape}
                for name, shape in self.shapes.items()
            ],
        }
        if self.pieces:
            rest["piece_payload"] = [
                {"tensorname": name, "shape": shape, "extents": extents}
                for name, (shape, extents) in self.pieces.items()
            ]
        if self.shards:
            rest["shard_payload"] = [
                {"tensorname": name, **shard._asdict()} for name, shard in self.shards.items()
            ]
        # The long list is formatted directly, in a third of the time that json.dumps takes.
        records = ",".join(
            [
                f'{{"tensorname":{_quoted(name)},"start_idx":{start},"length":{length}}}'
                for name, (start, length) in self.records.items()
            ]
        )
        text = f'{json.dumps(rest)[:-1]}, "tensor_payload": [{records}]'.encode()
        return text + _CHECKSUM % extend(0, text)

    @classmethod
    def decode(cls, data: bytes, step: int) -> StepIndex:
        """Parse the index file of global step `step`, ours or smdebug's."""
        _checked_length(data)
        try:
            content = json.loads(data)
            meta = content["meta"]
            version = int(meta.get("format_version", 0))
            check_format(version)
            at = StepId(step, ModeKeys[meta["mode"]], int(meta["mode_step"]))
            index = cls(at, meta.get("event_file_name"), meta.get("time_us"), version)
            records = content.get("tensor_payload") or ()
            index.records = dict(zip(map(_name_of, records), map(_extent_of, records), strict=True))
            for entry in content.get("shape_payload") or ():
                index.shapes[entry["originalname"]] = _shape(entry)
            for entry in content.get("piece_payload") or ():
                extents = [(int(start), int(length)) for start, length in entry["extents"]]
                index.pieces[entry["tensorname"]] = (_shape(entry), extents)
            for entry in content.get("shard_payload") or ():
                index.shards[entry["tensorname"]] = _shard(entry)
            index.mirrors = list(meta.get("mirrors", ()))
            index.mirrors_only = bool(meta.get("mirrors_only"))
            index.private = list(meta.get("private", ()))
            index.marks = list(meta.get("marks", ()))
            # Joining raises TypeError unless every name is a string.
            "".join((*index.records, *index.shapes, *index.pieces, *index.shards))
            "".join((*index.mirrors, *index.private, *index.marks))
            _check_inside_run(index.event_file)
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as e:
            raise DamagedRecord(f"it is not an index file ({type(e).__name__}: {e})") from None
        return index


def split_index(data: bytes) -> tuple[bytes, bytes]:
    """Check an index file, and split it into an index that lists no tensors, and their listing.

    Steps with equal listings hold the same tensors in the same places. A file that is laid out in
    another way comes back whole, with an empty listing.
    """
    end = _checked_length(data)
    head = _HEAD.match(data)
    return (head[0] + b"}", data[head.end() : end]) if head else (data, b"")


def has_checksum(data: bytes) -> bool:
    """Whether an index file ends with a checksum, as all of ours do."""
    return data.startswith(_CHECKSUM_KEY, len(data) - _CHECKSUM_BYTES)


def _checked_length(data: bytes) -> int:
    """How many bytes come before the checksum, which must hold. smdebug's files have none."""
    end = len(data) - _CHECKSUM_BYTES
    if not has_checksum(data):
        return len(data)
    if data[end:] != _CHECKSUM % extend(0, data[:end]):
        raise DamagedRecord("it fails its checksum")
    return end


def check_format(version: int) -> None:
    """Refuse files from a later release, which this one might misread."""
    if version > FORMAT_VERSION:
        raise SMDebugNotImplementedError(
            f"This run has format version {version}, and this smdebug_lite reads up to "
            f"{FORMAT_VERSION}. Upgrade smdebug_lite."
        )


def _shard(entry: dict[str, Any]) -> Shard:
    shard = Shard(*(_shape(entry, key) for key in Shard._fields))
    if not shard.fits():
        raise ValueError(f"{shard!r:.120} does not fit")
    return shard


def _shape(entry: dict[str, Any], key: str = "shape") -> tuple[int, ...]:
    shape = tuple(entry[key])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r:.80} is not a shape")
    return shape


def _check_inside_run(key: str | None) -> None:
    if key is not None and ".." in key.replace("\\", "/").split("/"):
        raise ValueError(f"event_file_name {key!r:.80} leads outside the run")
