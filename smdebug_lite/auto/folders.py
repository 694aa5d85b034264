"""Choosing a folder for a run."""

from __future__ import annotations

import itertools
import os
import re
import time

from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage.store import LocalStore

RUNS_FOLDER = "smdebug_runs"
# In the folder of `run`: where the script's own call of `watch` records.
OWN_WATCH = "own_watch.json"


def fresh_folder(script: str) -> str:
    """Make `smdebug_runs/<time>-<script>`, which git is told to ignore."""
    stem = re.sub(r"[^\w.-]", "_", os.path.basename(script).removesuffix(".py"))[:80]
    store = LocalStore(os.path.abspath(RUNS_FOLDER))
    try:
        if not store.exists(".gitignore"):
            store.put(".gitignore", b"*\n")
        return new_folder(store.path(f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}"))
    except OSError as error:
        raise SMDebugRuntimeError(
            f"Cannot make a folder in {store.root}: {error.strerror}. "
            "Name another, with out_dir= or --out."
        ) from None


def new_folder(first_choice: str) -> str:
    """Make this folder, or else the first of `<folder>-2`, `<folder>-3`... that is free."""
    folder, numbers = first_choice, itertools.count(2)
    while True:
        try:
            os.mkdir(folder)
            return folder
        except FileExistsError:
            folder = f"{first_choice}-{next(numbers)}"
