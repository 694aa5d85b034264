"""Listing and reading the profiler's files, in a folder that may come from anyone.

No link is followed, nothing but a regular file is read, and sizes are checked before anything is
parsed. What is wrong with a file is worded to follow "<path> is damaged: ".
"""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout
from smdebug_lite.storage.trace_writer import EXTENT_EVENT

MAX_FILE_BYTES = 256 << 20
# Real traces shrink 10 to 20 times, and a bomb a thousand times.
MAX_EXPANSION = 250
# Parsed, a value takes some 70 bytes, however short its text.
MAX_JSON_VALUES = 20_000_000
MIN_BYTES_PER_BRACKET = 12
MAX_FOLDER_DEPTH = 10
# Times, in microseconds, end in the year 2255. Up to there a float holds them exactly.
MAX_TIME_US = 2**53

OnDamage = Callable[[Path, str], None]

_SMALL_BYTES = 1 << 20
_LINK = "it is a link, and links are not followed"
_SPECIAL = "it is not a regular file"
# Without the second flag, opening a FIFO waits for a writer.
_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))

# Each try after a broken event may scan the rest of the file.
MAX_BROKEN_PLACES = 16

_EXTENT_LINE = re.compile(rf',\n({{"name": "{EXTENT_EVENT}".*}})\n\]\n?\Z'.encode())
_TAIL_BYTES = 512
_BASE_TIME = re.compile(r'"baseTimeNanoseconds"\s*:\s*(\d{1,19})\b')
_NO_TRACE = "it is not a Chrome trace: a JSON list of events, or an object with traceEvents"


@lru_cache(maxsize=4096)
def warn_of_damage(path: Path, why: str) -> None:
    """Name a damaged file once, however often it is read."""
    message = f"{path} is damaged: {why}. The rest of the run is read."
    logger.warning("%s", message if message.isprintable() else ascii(message)[1:-1])


def files_below(
    folder: Path, on_damage: OnDamage = warn_of_damage, depth: int = MAX_FOLDER_DEPTH
) -> Iterator[Path]:
    """The regular files in a folder, and then those in its subfolders."""
    try:
        if folder.is_symlink():
            on_damage(folder, _LINK)
            return
        with os.scandir(folder) as listing:
            entries = list(listing)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        on_damage(folder, f"it cannot be listed ({error.strerror})")
        return
    folders = []
    for entry in entries:
        path = folder / entry.name
        if entry.is_file(follow_symlinks=False):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            on_damage(path, _LINK if entry.is_symlink() else _SPECIAL)
        elif depth:
            folders.append(path)
        else:
            on_damage(path, f"it lies more than {MAX_FOLDER_DEPTH} folders deep")
    for path in folders:
        yield from files_below(path, on_damage, depth - 1)


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read. Raises FileNotFoundError, or else DamagedRecord."""
    try:
        descriptor = os.open(path, os.O_RDONLY | _FLAGS)
    except FileNotFoundError:
        raise
    except OSError as error:
        why = _LINK if error.errno == errno.ELOOP else f"it cannot be opened ({error.strerror})"
        raise DamagedRecord(why) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DamagedRecord(_SPECIAL)
    return open(descriptor, "rb")


def read_bounded(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A whole file of at most `limit` bytes."""
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > limit:
            raise DamagedRecord(f"it has {size:,} bytes, and the limit is {limit >> 20} MiB")
        return file.read(size)


def unzip(data: bytes) -> tuple[bytes, bool]:
    """What gzip data holds, and whether that is all of it."""
    limit = min(MAX_FILE_BYTES, max(_SMALL_BYTES, MAX_EXPANSION * len(data)))
    parts: list[bytes] = []
    # The first pass only measures, so that a bomb takes no memory.
    for keep in (False, True):
        stream, size = zlib.decompressobj(wbits=31), 0
        for start in range(0, len(data), 1 << 13):
            try:
                part = stream.decompress(data[start : start + (1 << 13)])
            except zlib.error as error:
                raise DamagedRecord(f"it does not decompress ({error})") from None
            if (size := size + len(part)) > limit:
                raise DamagedRecord(
                    f"it expands to over {MAX_EXPANSION} times its size, or over "
                    f"{MAX_FILE_BYTES >> 20} MiB"
                )
            parts += [part] * keep
            if stream.eof:
                break
    return b"".join(parts), stream.eof


def check_json_size(data: bytes) -> None:
    """Refuse JSON that would take far more memory than a real file of its size."""
    if len(data) <= _SMALL_BYTES:
        return
    brackets = data.count(b"{") + data.count(b"[")
    if brackets * MIN_BYTES_PER_BRACKET > len(data):
        raise DamagedRecord(f"more than one byte in {MIN_BYTES_PER_BRACKET} opens a bracket")
    if brackets + data.count(b",") > MAX_JSON_VALUES:
        raise DamagedRecord(f"it has over {MAX_JSON_VALUES:,} values")


def is_shallow(value: Any, depth: int) -> bool:
    """Whether parsed JSON nests no deeper than this."""
    level = [value]
    for _ in range(depth):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return True
    return False


def load_trace(path: Path, complain: Callable[[str], None]) -> dict[str, Any]:
    """A Chrome trace in its object form. Raises DamagedRecord if none of it can be read."""
    data = read_bounded(path)
    if data.startswith(b"\x1f\x8b"):
        data, whole = unzip(data)
        if not whole:
            complain("it is cut off")
    check_json_size(data)
    extent, end = _extent_in(data)
    if "crc32" in extent and extent["crc32"] != zlib.crc32(memoryview(data)[:end]):
        complain("it fails its checksum, so some of its times or names are wrong")
    # Other kinds, such as Horovod's, may go without their closing bracket for good.
    finished = path.name.endswith((layout.TIMELINE_SUFFIX, layout.DETAILED_SUFFIX))
    return parse_trace(data, complain, growing=not finished)


def parse_trace(
    data: bytes, complain: Callable[[str], None], growing: bool = False
) -> dict[str, Any]:
    """As `load_trace`, with no limits. Of a cut-off or broken text, the events that are whole."""
    text = data.decode("utf-8-sig", errors="replace")
    try:
        trace = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        trace = _whole_events(text, complain, growing)
    trace = {"traceEvents": trace} if isinstance(trace, list) else trace
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise DamagedRecord(_NO_TRACE)
    return trace


def read_extent(path: Path) -> dict[str, Any]:
    """What the last line of one of our timeline files says, if it is there and makes sense."""
    try:
        with open_regular(path) as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            return _extent_in(file.read(_TAIL_BYTES))[0]
    except DamagedRecord:
        return {}


def _extent_in(data: bytes) -> tuple[dict[str, Any], int]:
    """The last line's arguments, and where it starts."""
    if line := _EXTENT_LINE.search(data, max(0, len(data) - _TAIL_BYTES)):
        try:
            extent = json.loads(line[1])["args"]
            bounds = [n for low, high in extent["steps"].values() for n in (low, high)]
            if all(abs(n) < MAX_TIME_US for n in (extent["first_us"], *bounds)):
                return extent, line.start()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
    return {}, 0


def _whole_events(text: str, complain: Callable[[str], None], growing: bool) -> dict[str, Any]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    start = re.search(r'\A\s*\[|"traceEvents"\s*:\s*\[|\n(?=\{"name")', text)
    if start is None and not re.match(r"\s*(\{|\Z)", text):
        raise DamagedRecord(_NO_TRACE)
    position, events, broken = start.end() if start else len(text), [], 0
    if start and start[0] == "\n":  # Its opening is lost.
        broken = 1
    while broken < MAX_BROKEN_PLACES and (between := gap.match(text, position)):
        if (position := between.end()) == len(text):
            break
        try:
            event, position = decoder.raw_decode(text, position)
            events.append(event)
        except (ValueError, RecursionError):
            if (position := text.find("\n{", position)) < 0:
                break
            broken += 1
    if broken:
        complain("some of its lines are not JSON")
    elif not growing:
        complain("it is cut off")
    base = _BASE_TIME.search(text, 0, start.end()) if start else None
    return {"baseTimeNanoseconds": int(base[1]) if base else 0, "traceEvents": events}
