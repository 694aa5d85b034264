"""A folder as a store: put, list and ranged read, which an object store could offer too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

import numpy as np

from smdebug_lite.exceptions import SMDebugNotImplementedError, SMDebugTypeError
from smdebug_lite.storage.layout import GROWING

Buffer = bytes | np.ndarray

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def local_path(name: str, path: object) -> str:
    """Return `path` made absolute, so that it outlasts a change of working directory."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)):
        raise SMDebugTypeError(f"{name} must be a folder's path, such as 'runs/a', not {path!r}.")
    if "://" in text:
        raise SMDebugNotImplementedError(
            f"{name} {text!r} is remote, and only local folders are supported. "
            "Use a local folder, and copy it with your storage's own tool."
        )
    return os.path.abspath(os.path.expanduser(text))


class LocalStore:
    """The files below one folder, by keys with forward slashes. Failures are OSErrors."""

    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, key: str) -> str:
        """Where `key` lies on disk."""
        return f"{self.root}/{key}"

    def exists(self, key: str) -> bool:
        """Whether there is such a file or folder."""
        return os.path.exists(self.path(key))

    def list(self, folder: str) -> list[str]:
        """The sorted names in a folder; none if it is missing."""
        return sorted(self.names(folder))

    def names(self, folder: str) -> set[str]:
        """As `list`, in no order."""
        try:
            return set(os.listdir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def stamp(self, key: str) -> object:
        """A value that changes when a file or a folder does; None if it is missing."""
        try:
            status = os.stat(self.path(key))
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino

    def size(self, key: str) -> int:
        """A file's length in bytes."""
        return os.path.getsize(self.path(key))

    def read(self, key: str, start: int = 0) -> bytes:
        """A file from `start` to its end."""
        with open(self.path(key), "rb", buffering=0) as file:
            file.seek(start)
            return file.readall()

    def read_range(self, key: str, start: int, length: int) -> bytes:
        """A short range; less of it if the file ends first."""
        descriptor = os.open(self.path(key), _READ_FLAGS)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, length)
        finally:
            os.close(descriptor)

    def read_into(self, key: str, start: int, buffer: np.ndarray) -> int:
        """Fill a byte array from `start` on, and return how many bytes there were."""
        with open(self.path(key), "rb") as file:
            file.seek(start)
            return file.readinto(buffer.data)

    def put(self, key: str, data: bytes) -> None:
        """Write a whole file. Readers see all of it or none."""
        try:
            self._write(key + GROWING, "wb", (data,))
            self.publish(key)
        except OSError:
            self.remove(key + GROWING)
            raise

    def create(self, key: str, data: bytes) -> None:
        """Write a file, or raise FileExistsError."""
        self._write(key, "xb", (data,))

    def append(self, key: str, parts: Iterable[Buffer], fresh: bool = False) -> None:
        """Add to a file's end; with `fresh`, in place of what it held."""
        self._write(key, "wb" if fresh else "ab", parts)

    def publish(self, key: str) -> None:
        """Give a file that grew under its temporary name its final one."""
        os.replace(self.path(key + GROWING), self.path(key))

    def remove(self, key: str) -> None:
        """Delete a file, if that is possible."""
        with contextlib.suppress(OSError):
            os.remove(self.path(key))

    def _write(self, key: str, mode: str, parts: Iterable[Buffer]) -> None:
        # Unbuffered: a buffer that a forked child inherited could be flushed a second time.
        path = self.path(key)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, mode, buffering=0))
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                file = stack.enter_context(open(path, mode, buffering=0))
            for part in parts:
                rest = memoryview(part)  # type: ignore[arg-type]
                while rest:
                    rest = rest[file.write(rest) :]
