"""A prefix in a bucket as a store."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.s3.client import Denied, Unsupported, client, explained, missing
from smdebug_lite.storage.store import MAX_FILE_BYTES, S3, Item, Result, Store, too_long

THREADS = 16
PART_BYTES = 8 << 20

_THREAD_NAME = "smdebug_lite s3"
_COPY_BYTES = 1 << 20
# The names of directory buckets and of their access points. They list no prefix but a folder.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


class S3Store(Store):
    """An object that is missing is a FileNotFoundError. Other failures are `client`'s errors.

    Sizes and stamps are those of the latest listing that showed the object.
    """

    remote = True

    def __init__(self, root: str, patient: bool = True) -> None:
        super().__init__(root)
        self._bucket, _, prefix = root.removeprefix(S3).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._patient = patient
        self._lists_only_folders = self._bucket.endswith(_DIRECTORY_BUCKETS)
        self._seen: dict[str, tuple[int, str]] = {}

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        if threading.current_thread().name.startswith(_THREAD_NAME):
            yield from map(work, items)  # There are threads enough.
            return
        client(self._patient)  # Made once, and not by each thread.
        pool = ThreadPoolExecutor(THREADS, _THREAD_NAME)
        ahead: deque[Future[Result] | Item] = deque()
        try:
            for item in items:
                try:
                    ahead.append(pool.submit(work, item))
                except RuntimeError:  # Python is exiting, and starts no more threads.
                    ahead.append(item)
                if len(ahead) >= 2 * THREADS:
                    yield _result(work, ahead.popleft())
            while ahead:
                yield _result(work, ahead.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def exists(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        return name in self._names(folder, "" if self._lists_only_folders else name)

    def names(self, folder: str) -> set[str]:
        return self._names(folder, "")

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        for page in self._pages(f"{folder}/" if folder else ""):
            for entry in page.get("Contents", ()):
                key = self._note(entry)
                if not {"", ".", ".."} & set(key.replace("\\", "/").split("/")):
                    yield key, entry["Size"]

    def stamp(self, key: str) -> object:
        with contextlib.suppress(FileNotFoundError):
            return self._look_at(key)
        return None

    def size(self, key: str) -> int:
        return self._look_at(key)[0]

    def modified_us(self, key: str) -> int:
        return round(self._call("head_object", key)["LastModified"].timestamp() * 1e6)

    def read(self, key: str, start: int = 0) -> bytes:
        with self._body(key, {"Range": f"bytes={start}-"} if start else {}) as (body, length):
            if length > MAX_FILE_BYTES:
                raise too_long()
            return body.read() if length else b""

    def read_range(self, key: str, start: int, length: int) -> bytes:
        buffer = np.empty(length, np.uint8)
        return buffer[: self.read_into(key, start, buffer)].tobytes()

    def read_into(self, key: str, start: int, buffer: np.ndarray) -> int:
        def fill(offset: int) -> int:
            part, filled = buffer[offset : offset + PART_BYTES], 0
            span = f"bytes={start + offset}-{start + offset + len(part) - 1}"
            with self._body(key, {"Range": span}) as (body, length):
                if length > len(part):
                    raise SMDebugRuntimeError(f"The server of {self.root} ignores byte ranges.")
                while length and (chunk := body.read(_COPY_BYTES)):
                    part[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    filled += len(chunk)
            return filled

        offsets = range(0, len(buffer), PART_BYTES)
        return sum(self.each(fill, offsets) if len(offsets) > 1 else map(fill, offsets))

    def put(self, key: str, data: bytes) -> None:
        self._call("put_object", key, Body=data)
        self._seen.pop(key, None)

    def create(self, key: str, data: bytes) -> None:
        """Write an object, or raise FileExistsError. Not every server can tell."""
        try:
            self._call("put_object", key, Body=data, IfNoneMatch="*")
        except Unsupported:
            self.put(key, data)

    def upload(self, key: str, path: str, on_progress: Callable[[int], None]) -> None:
        """Write a large object from a file, in parts."""
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(PART_BYTES, max_concurrency=4, multipart_chunksize=PART_BYTES)
        with explained(self.path(key)):
            client(self._patient).upload_file(
                path, self._bucket, self._prefix + key, Callback=on_progress, Config=config
            )

    def remove(self, key: str) -> None:
        self._call("delete_object", key)
        self._seen.pop(key, None)

    def _call(self, operation: str, key: str, **arguments: Any) -> Any:
        try:
            with explained(self.path(key)):
                call = getattr(client(self._patient), operation)
                return call(Bucket=self._bucket, Key=self._prefix + key, **arguments)
        except Denied:
            if operation in ("get_object", "head_object") and not self.exists(key):
                raise missing(self.path(key)) from None
            raise

    @contextlib.contextmanager
    def _body(self, key: str, arguments: dict[str, str]) -> Iterator[tuple[Any, int]]:
        try:
            answer = self._call("get_object", key, **arguments)
        except EOFError:  # The range begins past the end.
            yield None, 0
            return
        with explained(self.path(key)), contextlib.closing(answer["Body"]) as body:
            yield body, answer["ContentLength"]

    def _pages(self, prefix: str, **arguments: str) -> Iterator[dict[str, Any]]:
        with explained(self.root):
            pages = client(self._patient).get_paginator("list_objects_v2")
            yield from pages.paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix, **arguments
            )

    def _names(self, folder: str, beginning: str) -> set[str]:
        folder = f"{folder}/" if folder else ""
        keys: list[str] = []
        for page in self._pages(folder + beginning, Delimiter="/"):
            keys += map(self._note, page.get("Contents", ()))
            keys += (p["Prefix"][len(self._prefix) : -1] for p in page.get("CommonPrefixes", ()))
        return {key[len(folder) :] for key in keys} - {"", ".", ".."}

    def _note(self, entry: dict[str, Any]) -> str:
        key: str = entry["Key"][len(self._prefix) :]
        if not key.startswith(f"{layout.INDEX}/"):  # There are many, and no one asks.
            self._seen[key] = entry["Size"], entry.get("ETag", "")
        return key

    def _look_at(self, key: str) -> tuple[int, str]:
        if (seen := self._seen.get(key)) is None:
            answer = self._call("head_object", key)
            seen = answer["ContentLength"], answer.get("ETag", "")
            if key.startswith(f"{layout.EVENTS}/"):  # These never change their size.
                self._seen[key] = seen
        return seen


def _result(work: Callable[[Item], Result], entry: Future[Result] | Item) -> Result:
    return entry.result() if isinstance(entry, Future) else work(entry)
