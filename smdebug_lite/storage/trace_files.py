"""Listing and reading the profiler's files, in a folder that may come from anyone.

No link is followed, nothing but a regular file is read, and sizes are checked before anything is
parsed. What is wrong with a file is worded to follow "<path> is damaged: ".
"""

from __future__ import annotations

import errno
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import DamagedRecord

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
