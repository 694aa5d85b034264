"""The part of a disk that we leave to the job, whose checkpoints matter more than any record."""

from __future__ import annotations

import errno
import os
import shutil

FLOOR_BYTES = 1 << 30
# Of a disk under 10 GiB, this share is left.
_FLOOR_SHARE = 0.1


def require_room(path: str | os.PathLike[str], nbytes: int = 0) -> None:
    """Raise as a full disk does, if writing so much at `path` would go below the floor."""
    nearest = os.path.abspath(path)
    while not os.path.exists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    total, _, free = shutil.disk_usage(nearest)
    floor = min(FLOOR_BYTES, int(total * _FLOOR_SHARE))
    if total and free - nbytes < floor:  # Some network file systems report no size.
        raise OSError(errno.ENOSPC, f"the disk's last {floor / 2**20:.4g} MiB are left to the job")


def has_room(path: str, nbytes: int) -> bool:
    """Whether `require_room` would pass."""
    try:
        require_room(path, nbytes)
    except OSError:
        return False
    return True
