"""`launch`: what an Estimator's `fit` does with the debugger's settings, on this machine."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal

from smdebug_lite.auto.folders import fresh_folder, run_name
from smdebug_lite.capture.hook_config import load_hook_config
from smdebug_lite.capture.settings import check_writable
from smdebug_lite.core import environment
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.values import to_float
from smdebug_lite.debugger import job_files
from smdebug_lite.debugger.hook_config import DebuggerHookConfig, TensorBoardOutputConfig
from smdebug_lite.debugger.job import LocalJob
from smdebug_lite.debugger.profiler_config import ProfilerConfig
from smdebug_lite.detectors.source import LAUNCH_FILE
from smdebug_lite.exceptions import (
    SMDebugFileNotFoundError,
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
)
from smdebug_lite.rules.actions import as_actions
from smdebug_lite.rules.catalog import as_specs, build
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.places import Places
from smdebug_lite.storage.store import LocalStore, location

Path = str | os.PathLike[str]


def launch(
    command: Path | Sequence[Path],
    debugger_hook_config: DebuggerHookConfig | Literal[False] | None = None,
    profiler_config: ProfilerConfig | None = None,
    tensorboard_output_config: TensorBoardOutputConfig | None = None,
    rules: Any = None,
    *,
    out_dir: Path | None = None,
    actions: Any = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdout: IO[Any] | int | None = None,
    stderr: IO[Any] | int | None = None,
    stop_grace_seconds: float = 120,
) -> LocalJob:
    """Start a training script with these settings, and follow it with the rules. Returns at once.

    `command` is a list, or text that is split as a shell would; no shell runs. A leading `.py` file
    runs under this Python. The script takes its hook from `get_hook(create_if_not_exists=True)`.
    `actions` run for each rule that finds issues, and `env` adds to the script's environment.
    A wrong setting raises before the script starts. docs/sagemaker.md says where the files go.
    """
    arguments = _arguments(command, cwd, (env or {}).get("PATH"))
    hook = _checked("debugger_hook_config", debugger_hook_config or None, DebuggerHookConfig)
    profiler = _checked("profiler_config", profiler_config, ProfilerConfig)
    board = _checked(
        "tensorboard_output_config", tensorboard_output_config, TensorBoardOutputConfig
    )
    hook, grace = hook or DebuggerHookConfig(), to_float("stop_grace_seconds", stop_grace_seconds)
    listed = list(rules) if isinstance(rules, list | tuple) else [rules] * (rules is not None)
    specs, actions = as_specs(listed), as_actions(actions)
    detectors = [detector for spec in specs for detector in build(spec)]
    if debugger_hook_config is False and (specs or profiler or board):
        raise SMDebugValueError(
            "debugger_hook_config=False switches the hook off, and rules, the profiler and "
            "TensorBoard all need it. Leave that argument out."
        )
    if profiler is None:
        needed = any(d.reads_samples or d.reads_spans for d in detectors)
        profiler = ProfilerConfig(disable_profiler=not needed)
    if profiler.system_monitor_interval_millis is not None:
        job_files.checked_interval(profiler.system_monitor_interval_millis)

    script = next((argument for argument in arguments if argument.endswith(".py")), arguments[0])
    name = f"{run_name(script)}-{os.urandom(2).hex()}"  # Many jobs share one s3_output_path.
    run = location("out_dir", out_dir) if out_dir else None
    run = run or job_files.location_of(
        hook.container_local_output_path, hook.s3_output_path, f"{name}/debug-output"
    )
    own_path = profiler._to_request_dict().get("ProfilingParameters", {}).get("LocalPath")
    profiles = job_files.location_of(own_path, profiler.s3_output_path, f"{name}/profiler-output")
    boards = board and job_files.location_of(
        board.container_local_output_path, board.s3_output_path, f"{name}/tensorboard-output"
    )
    of_rules = [c for rule in listed for c in getattr(rule, "collection_configs", None) or ()]
    hook_document = job_files.hook_document(hook, of_rules, detectors)
    resume = _check_hook_document(hook_document)
    run = hook_document["LocalPath"] = run or fresh_folder(script)
    profiler_document = job_files.profiler_document(profiler, profiles or run, detectors)
    documents = {
        environment.HOOK_CONFIG: (job_files.HOOK_FILE, hook_document),
        environment.PROFILER_CONFIG: (job_files.PROFILER_FILE, profiler_document),
    }
    if board:
        document = {"LocalPath": boards or f"{run}/{layout.TENSORBOARD}"}
        documents[environment.TENSORBOARD_CONFIG] = job_files.TENSORBOARD_FILE, document

    places = Places()
    try:
        for elsewhere in filter(None, (run, profiles, boards)):
            places.folder(elsewhere, resume)  # Raises now for a bucket that cannot be written to.
        store = places.store(run)
        _require_free(store, resume)
        variables = {
            **os.environ,
            environment.USE_SMDEBUG: "false" if debugger_hook_config is False else "true",
            **{variable: job_files.write(store, *file) for variable, file in documents.items()},
            **{key: str(value) for key, value in (env or {}).items()},
        }
        if not store.exists(layout.ATTEMPTS):
            job_files.write(store, LAUNCH_FILE, {"start_us": now_us()})
        process = _start(arguments, env=variables, cwd=cwd, stdout=stdout, stderr=stderr)
    except BaseException:
        places.release(wait=False)
        raise
    return LocalJob(process, places, store, profiler_document, specs, actions, grace)


def _start(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(arguments, **options)
    except OSError as error:
        raise SMDebugFileNotFoundError(
            f"Cannot start {shlex.join(arguments)}: {error.strerror}. Check its path and cwd."
        ) from None


def _checked(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind | None):
        raise SMDebugTypeError(
            f"{name} must be a {kind.__name__} of smdebug_lite.debugger, not {value!r:.80}."
        )
    return value


def _arguments(command: Path | Sequence[Path], cwd: Path | None, path: str | None) -> list[str]:
    if isinstance(command, str) and not os.path.isfile(os.path.join(cwd or "", command)):
        arguments = shlex.split(command)
    else:
        arguments = [str(a) for a in (command if isinstance(command, list | tuple) else [command])]
    if not arguments:
        raise SMDebugValueError("The command is empty. Give a script, as in 'train.py --epochs 3'.")
    if not arguments[0].endswith(".py"):
        if not os.path.dirname(arguments[0]) and not shutil.which(arguments[0], path=path):
            raise SMDebugFileNotFoundError(
                f"Cannot start {arguments[0]!r}: there is no such program. Give a script, as in "
                "['train.py', '--epochs', '3'], or a program with its arguments."
            )
        return arguments
    if not os.path.isfile(script := os.path.join(cwd or "", arguments[0])):
        raise SMDebugFileNotFoundError(f"There is no script {os.path.abspath(script)}.")
    return [sys.executable, *arguments]


def _check_hook_document(document: dict[str, Any]) -> bool:
    """Raise now for what the script's hook would refuse. Says whether the job resumes a run."""
    with tempfile.TemporaryDirectory() as folder:
        path = job_files.write(LocalStore(folder), "config.json", document)
        try:
            return bool(load_hook_config(path).arguments.get("resume"))
        except SMDebugValueError as error:
            message = str(error).replace(f"hook config {path}", "debugger_hook_config")
            raise SMDebugValueError(message) from None


def _require_free(store: LocalStore, resume: bool) -> None:
    check_writable("out_dir", store.root)
    if any(attempt.is_running() for attempt in read_attempts(store)):
        raise SMDebugRuntimeError(f"A job is writing to {store.name}. Choose a new out_dir.")
    if not resume and any(map(store.exists, (layout.ATTEMPTS, layout.COLLECTIONS))):
        raise SMDebugRuntimeError(
            f"{store.name} already holds a run, which is never overwritten. Choose a new out_dir, "
            "or continue that run with hook_parameters={'resume': 'true'}."
        )
