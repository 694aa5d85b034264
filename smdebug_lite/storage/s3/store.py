"""A prefix in a bucket as a store, with boto3's failures as errors that name the fix."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np

from smdebug_lite.exceptions import SMDebugNotImplementedError, SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.store import MAX_FILE_BYTES, S3, Item, Result, Store, too_long

CONNECTIONS = 32

_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_LIBRARIES = ("botocore", "boto3", "s3transfer", "urllib3")
# boto3 sends checksums since 1.36, which other servers reject in all sorts of words.
_CHECKSUMS = "If the server is not AWS's own, try AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
_PASSING = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted")

THREADS = 16
PART_BYTES = 8 << 20

_THREAD_NAME = "smdebug_lite s3"
_COPY_BYTES = 1 << 20
# The names of directory buckets and of their access points. They list no prefix but a folder.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


# Neither is an OSError, which readers would take for damage to one file, and pass over.
class Unreachable(SMDebugRuntimeError):
    """S3 gave no answer, or one that a later try may change."""


class Refused(SMDebugRuntimeError):
    """Trying again will not help until someone changes something."""


class Denied(Refused):
    """S3 says no. Of a missing object it also does so to some who may list only a prefix."""


class _BadCredentials(Refused):
    pass


class Unsupported(Refused):
    """A server other than AWS's lacks a feature."""


def client(patient: bool) -> Any:
    """A client for any thread, by the usual AWS settings. An impatient one gives up in seconds."""
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _client(patient, os.getpid(), settings)


@lru_cache(maxsize=4)
def _client(patient: bool, pid: int, settings: object) -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise SMDebugNotImplementedError(
            "An s3:// address needs boto3: pip install boto3."
        ) from None
    config = Config(max_pool_connections=CONNECTIONS, connect_timeout=10)
    if not patient:
        retries = {"total_max_attempts": 2, "mode": "standard"}
        config = config.merge(Config(connect_timeout=3, read_timeout=15, retries=retries))
    try:
        return boto3.session.Session().client("s3", config=config)
    except Exception as error:
        raise Refused(f"The AWS settings are wrong: {error}. Check the AWS_ variables.") from None


@contextlib.contextmanager
def explained(address: str) -> Iterator[None]:
    """Turns boto3's errors about the object or prefix at `address` into ours."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _LIBRARIES:
            raise
        # A managed upload wraps the error of the request that failed.
        cause = error.__context__ if type(error).__name__ == "S3UploadFailedError" else error
        ours = _explain(address, cause or error)
        if isinstance(ours, _BadCredentials):
            # A client keeps keys from a file for good, and also the lack of any.
            _client.cache_clear()
        raise ours from None


def missing(address: str) -> FileNotFoundError:
    """The error for an object that is not there."""
    return FileNotFoundError(errno.ENOENT, "No such object", address)


def _explain(address: str, error: BaseException) -> Exception:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return _explain_answer(address, error, status, error.response.get("Error", {}).get("Code"))
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return _BadCredentials(
            f"There are no AWS credentials for {address}. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return _BadCredentials(f"The AWS login for {address} has ended ({error}). Renew it.")
    if isinstance(error, exceptions.ParamValidationError):
        return Refused(f"{address} is no address in S3. Check the bucket's name.")
    return Unreachable(
        f"S3 cannot be reached for {address} ({error}). Check the network and AWS_ENDPOINT_URL."
    )


def _explain_answer(address: str, error: BaseException, status: int, code: str | None) -> Exception:
    bucket = address.split("/")[2]
    if code == "NoSuchBucket":
        return Refused(f"There is no bucket {bucket!r}. Check its name, or create it.")
    if status == 404 and code != "NoSuchUpload":
        return missing(address)
    if status == 412:
        return FileExistsError(errno.EEXIST, "The object exists", address)
    if status == 416:
        return EOFError(address)
    if code in _BAD_KEYS or code == "400":  # The answer to a HEAD has no body to say more in.
        return _BadCredentials(f"S3 rejects the credentials for {address} ({code}). Renew them.")
    if code == "InvalidObjectState":
        return Refused(f"{address} is archived. Restore it first.")
    if status in (401, 403) and code != "RequestTimeTooSkewed":
        return Denied(
            f"Access to {address} is denied. Reading takes s3:ListBucket and s3:GetObject, and "
            "recording s3:PutObject too. Check the policy, and which AWS_PROFILE is in use."
        )
    if status == 501:
        return Unsupported(f"S3 refuses {address} ({error}). {_CHECKSUMS}")
    if status >= 500 or status in (404, 429) or code in _PASSING:
        return Unreachable(f"S3 is failing for {address} ({error}). Try again later.")
    if code == "RequestTimeTooSkewed":
        return Refused(f"S3 refuses {address} because this machine's clock is wrong. Set it.")
    return Refused(f"S3 refuses {address} ({error}). {_CHECKSUMS}")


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
