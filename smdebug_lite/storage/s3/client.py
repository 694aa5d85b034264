"""boto3's client, and its failures as errors that name the cause and the fix."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from smdebug_lite.exceptions import SMDebugNotImplementedError, SMDebugRuntimeError

CONNECTIONS = 32

_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_LIBRARIES = ("botocore", "boto3", "s3transfer", "urllib3")
# boto3 sends checksums since 1.36, which other servers reject in all sorts of words.
_CHECKSUMS = "If the server is not AWS's own, try AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
_PASSING = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted")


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
