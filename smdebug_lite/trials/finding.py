"""Telling a run from any other folder, and suggesting the run that a wrong path meant."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

from smdebug_lite.exceptions import SMDebugFileNotFoundError
from smdebug_lite.storage import layout
from smdebug_lite.storage.places import open_store
from smdebug_lite.storage.store import LocalStore, Store

_SIGNS_OF_A_RUN = (
    layout.RUN_FILE,
    layout.ATTEMPTS,
    layout.COLLECTIONS,
    f"{layout.INDEX}/{0:09}",
    layout.END_MARKER,
)
_ONLY_PROFILES = "it holds profiler data alone, which create_trial(path, profiler=True) opens."
_NO_PROFILES = "it holds tensors, but no profiler data."
_LATER = " If its job has yet to start, create_trial(path, wait=60) waits for it."
_SEARCHED_FOLDERS = 500  # Keeps the error prompt in a home folder or on a network disk.
_SHOWN = 3
_ALIKE = 0.6


def _is_run(path: str) -> bool:
    """Whether a hook, ours or smdebug's, has begun to write in this folder."""
    return any(map(LocalStore(path).exists, _SIGNS_OF_A_RUN))


def require_run(store: Store, wait: float, profiler: bool | None = False) -> None:
    """Return once `store` holds a run; raise if it still does not after `wait` seconds.

    `profiler` asks for profiler data in place of tensors, and None for either.
    """
    deadline = time.monotonic() + wait
    signs = _SIGNS_OF_A_RUN * (not profiler) + layout.FOLDERS * (profiler is not False)
    while not any(map(store.exists, signs)):
        if time.monotonic() >= deadline:
            cause = _explain_remote(store) if store.remote else _explain(store.root)
            advice = f" Waited {wait:g} s for it." if wait else _LATER * _is_vacant(store)
            raise SMDebugFileNotFoundError(f"No run in {store.root}: {cause}{advice}")
        time.sleep(min(2, wait / 10) if store.remote else 0.05)


def _is_vacant(store: Store) -> bool:
    """Whether a job that has yet to start may be about to write here. `launch` leaves configs."""
    try:
        return store.names("") <= {"config"} and not os.path.isfile(store.root)
    except OSError:
        return False


def _explain_remote(store: Store) -> str:
    if any(map(store.exists, layout.FOLDERS)):
        return _ONLY_PROFILES
    if any(map(store.exists, _SIGNS_OF_A_RUN)):
        return _NO_PROFILES
    if below := store.list("")[:_SHOWN]:
        return f"it holds other things, such as {', '.join(below)}."
    parent, _, _ = store.root.rpartition("/")
    beside = open_store(parent).list("") if store.root.count("/") > 2 else []
    alike = _most_alike(store.root, [f"{parent}/{name}" for name in beside], parent, _ALIKE)
    return "nothing is stored there." + f" Closest: {alike}." * bool(alike)


def _is_profiled(path: str) -> bool:
    return any(map(LocalStore(path).exists, layout.FOLDERS))


def _explain(path: str) -> str:
    existing = path
    while not os.path.isdir(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    if not os.access(existing, os.X_OK):
        return f"this user may not enter {existing}."
    if existing == path:
        cause = "nothing was recorded in this folder."
    else:
        cause = "it is a file, not a folder." if os.path.exists(path) else "no such folder."
    if _is_profiled(path):
        return _ONLY_PROFILES
    if _is_run(path):
        return _NO_PROFILES
    if os.path.exists(path) and (around := next(filter(_is_run, _parents(path)), None)):
        return f"{cause} It lies inside the run {around}."
    folders = list(islice(_folders_below(existing), _SEARCHED_FOLDERS))
    # Any run near the path is worth naming. One far from it has to look like it.
    cutoff = 0 if existing in (path, os.path.dirname(path)) else _ALIKE
    if runs := _most_alike(path, list(filter(_is_run, folders)), existing, cutoff):
        return f"{cause} Closest runs: {runs}."
    alike = _most_alike(path, folders[1:], existing, _ALIKE)
    return f"{cause} Closest folders: {alike}." if alike else cause


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _folders_below(top: str) -> Iterator[str]:
    """`top` and what lies up to three levels below it, nearest first, without entering a run."""
    queue = deque([(top, 0)])
    while queue:
        folder, depth = queue.popleft()
        yield folder
        if depth < 3 and not _is_run(folder):
            try:
                with os.scandir(folder) as entries:
                    visible = (e for e in islice(entries, 10_000) if not e.name.startswith("."))
                    queue.extend(sorted((e.path, depth + 1) for e in visible if e.is_dir()))
            except OSError:
                continue


def _most_alike(path: str, known: list[str], top: str, cutoff: float) -> str:
    from difflib import get_close_matches  # Only errors need it, and readers import fast.

    by_tail = {name[len(top) :].lower(): name for name in known}
    matches = get_close_matches(path[len(top) :].lower(), by_tail, _SHOWN, cutoff)
    return ", ".join(by_tail[tail] for tail in matches)
