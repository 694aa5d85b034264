"""`watch`: from a model to a flight recorder with live findings."""

from __future__ import annotations

import os
import sys
from functools import partial
from types import FrameType
from typing import Any

from smdebug_lite.auto import automatic, folders, frameworks
from smdebug_lite.auto.listening import Callback, Live
from smdebug_lite.auto.retiring import Watch
from smdebug_lite.auto.stop_on import checked_stop_on
from smdebug_lite.capture import lifetime
from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.storage.store import is_remote, location

# The folders that this process has recorded to.
_used: set[str] = set()


def begin(
    model: Any,
    out_dir: str | os.PathLike[str] | None,
    stop_on: Any,
    on_finding: Callback | None,
    on_vitals: Callback | None,
    options: dict[str, Any],
    caller: FrameType,
    adapter: Any = None,
) -> Any:
    """What `watch` does. `adapter` is its class, if not the one that the model calls for."""
    models = frameworks.models_in(model)
    kind, usual = frameworks.classes_for(models[0])
    new_hook = partial(frameworks.new_hook, kind, adapter or usual)
    for name, callback in (("on_finding", on_finding), ("on_vitals", on_vitals)):
        if not (callback is None or callable(callback)):
            raise SMDebugTypeError(f"{name} must be a function of a dict, not {callback!r:.80}.")
    named = None if out_dir is None else location("out_dir", out_dir)
    stops = checked_stop_on(stop_on)
    if run := automatic.current():
        options, stops = {**run.options, **options}, [*dict.fromkeys([*stops, *run.stop_on])]

    # This checks the options before anything is made or closed, and knows the process's role.
    latest = lifetime.latest_hook()
    idle = new_hook(named or folders.RUNS_FOLDER, None, {**options, "dry_run": True})
    lifetime.set_hook(latest)
    idle.findings = []
    worker = idle._session.worker
    if options.get("dry_run") or idle._session.is_foreign:
        return idle

    call = Watch(models, named, caller)
    call.close_older()
    if run and run.give_way() and named in (None, run.out_dir):
        options = {**options, "resume": True}  # The automatic watcher has claimed the folder.
    try:
        unnamed = run.folder_for(worker) if run else None
        folder = named or unnamed or folders.job_folder(_script(), worker, len(_used))
    except folders.NoFolder as error:
        logger.warning("%s", error)
        return idle
    if folder in _used and not options.get("resume"):
        folder = _next_to(folder, worker.world_size)
    listener = Live(stops, on_finding, on_vitals)
    hook = new_hook(folder, listener, options)
    hook.findings = listener.findings
    _used.add(folder)
    try:
        for each in models:
            frameworks.attach(hook, each)
        listener.begin(hook._session)
    except BaseException:
        hook.close()
        raise
    call.begin(hook, listener)
    if run and not worker.rank:
        run.note_own_watch(folder, run.folder_for(worker))
    return hook


def _next_to(folder: str, world_size: int) -> str:
    if world_size == 1 and not is_remote(folder):
        return folders.new_folder(folder)
    # Workers come to the same name without asking one another.
    return next(name for n in range(2, len(_used) + 2) if (name := f"{folder}-{n}") not in _used)


def _script() -> str:
    if "ipykernel" in sys.modules:
        return "notebook"
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    return module or getattr(main, "__file__", None) or "python"
