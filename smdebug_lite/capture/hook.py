"""The part of a hook that is the same for every framework.

An adapter says when a step begins (`_begin_step`) and hands over the tensors that the step's plan
wants. A wrong argument raises at construction. After that no failure of ours reaches the job,
unless `strict` is set.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

from smdebug_lite.capture import announcing, closing, lifetime, settings, sigterm
from smdebug_lite.capture.copier import Copier
from smdebug_lite.capture.destination import Destination
from smdebug_lite.capture.hook_collections import HookCollections
from smdebug_lite.capture.hook_config import blaming, find_config, load_hook_config
from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.capture.steps import StepCounter
from smdebug_lite.capture.stopping import StopWatch, TrainingStopped, deadline_seconds
from smdebug_lite.core import environment
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import Faults, guarded_for_user
from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.core.records import SCALAR_PREFIX
from smdebug_lite.core.reduction_config import ReductionConfig
from smdebug_lite.core.save_config import SaveConfig
from smdebug_lite.core.values import to_bool, to_float, to_int
from smdebug_lite.core.version import VERSION
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.profiler.session import Profiler
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.background import DEFAULT_BUFFER_BYTES
from smdebug_lite.storage.events import storable

AnyHook = TypeVar("AnyHook", bound="BaseHook")


class BaseHook(HookCollections):
    """Records a job's tensors and scalars into `out_dir`. docs/saving.md explains the arguments."""

    _copier: ClassVar[type[Copier]] = Copier
    _no_step_advice: ClassVar[str] = ""
    _always_profiles: ClassVar[bool] = False

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        export_tensorboard: bool = False,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | Mapping[ModeKeys, Any] | None = None,
        include_regex: str | Iterable[str] | None = None,
        include_collections: Iterable[str] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
        *,
        resume: bool = False,
        strict: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        max_run_bytes: int | None = None,
    ) -> None:
        self._to = Destination(out_dir, export_tensorboard, tensorboard_dir, max_run_bytes)
        self.out_dir, self.tensorboard_dir = self._to.out_dir, self._to.tensorboard_dir
        switched_off = not environment.smdebug_enabled()
        self.dry_run = to_bool("dry_run", dry_run) or switched_off
        self.include_workers = settings.checked_include_workers(include_workers)
        deadline_seconds()  # Checked before the folder is taken.
        self.mode = ModeKeys.GLOBAL
        self._set_up_collections(
            reduction_config, save_config, include_regex, include_collections, save_all
        )
        self._faults = Faults(to_bool("strict", strict))
        self._recorder: Recorder | None = None
        self._profiler: Profiler | None = None
        self._stop: StopWatch | None = None
        self._current: OpenStep | None = None
        # Custom tensors that came before the first step: name to (value, collections).
        self._early: dict[str, tuple[Any, list[str]]] = {}
        self._filled: set[str] = set()
        self._closed = False
        # This process is not to be recorded, so nothing is attached and no step is counted.
        self._foreign = switched_off or self._is_in_helper_process()
        resume = to_bool("resume", resume)
        try:
            self._start(resume, to_int("max_buffer_bytes", max_buffer_bytes, minimum=1 << 20))
        except BaseException:  # Ctrl-C must leave neither a claim on the folder nor a thread.
            self._close_parts()
            raise
        lifetime.set_hook(self)

    @classmethod
    def create_from_json_file(
        cls: type[AnyHook], json_file_path: str | os.PathLike[str] | None = None
    ) -> AnyHook:
        """A hook from a JSON config: this file, or the one in SMDEBUG_CONFIG_FILE_PATH."""
        config = load_hook_config(json_file_path)
        with blaming(f"hook config {config.path}"):
            hook = cls(**config.arguments)
        hook._lay_over(config.collections)
        hook.export_collections()
        return hook

    @property
    def step(self) -> int:
        """The global number of the latest step; -1 before the first."""
        return self._counter.upcoming(ModeKeys.GLOBAL).step - 1

    @property
    def mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode."""
        return self._counter.last_mode_steps()

    def set_mode(self, mode: ModeKeys) -> None:
        """Count the coming steps under this mode."""
        self.mode = as_mode(mode)

    @guarded_for_user
    def set_step(self, step: int) -> None:
        """Give the next TRAIN step this number, as after loading a checkpoint.

        Global steps count on, so nothing is overwritten. Where numbers repeat, the latest is read.
        """
        self._counter.renumber(ModeKeys.TRAIN, to_int("step", step))

    @guarded_for_user
    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Add one number to the series `scalar/<name>`, at the current step, whatever is due.

        `timestamp` is in Unix seconds. `sm_metric` sends the value to the metrics file too.
        """
        if not isinstance(value, float) and not self._is_one_number(value):
            raise SMDebugTypeError(
                f"save_scalar({name!r}) takes one number, not {value!r:.80}. "
                "Use save_tensor for anything else."
            )
        time_us = now_us() if timestamp is None else round(to_float("timestamp", timestamp) * 1e6)
        if self._is_recording() and self._recorder:
            at = self._counter.at or self._counter.upcoming(self.mode)
            self._recorder.save_scalar(f"{SCALAR_PREFIX}{name}", value, at, time_us, sm_metric)
            self._faults.raise_if_strict()

    @guarded_for_user
    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT,
    ) -> None:
        """Save any value at the current step, if one of these collections is due."""
        listed = collections_to_write
        names = [listed] if isinstance(listed, str) else list(listed)
        collections = [self.get_collection(name) for name in names]
        self._filled.update(names)
        if not self._is_recording():
            return
        at, time = self._counter.at, self._counter.time
        if at is None:
            try:
                self._early[str(tensor_name)] = (self._snapshot(tensor_value), names)
            except Exception as error:
                self._faults.report("tensors not saved", f"Cannot save {tensor_name!r}", error)
        elif due := [c for c in collections if self._planner.is_due(c, at, time)]:
            self._save_into(str(tensor_name), tensor_value, due)
        self._faults.raise_if_strict()

    @guarded_for_user
    def should_save_tensor_or_collection(self, tensor_name: str, collection_name: str) -> bool:
        """Whether the current step saves this tensor or this collection."""
        at, planner = self._counter.at, self._planner
        if at is None or not self._saves_tensors():
            return False
        if self._current and self._current.plan.wants(tensor_name):
            return True
        collection = planner.manager.collections.get(collection_name)
        on = planner.is_on(collection_name) or collection_name in self._filled
        return collection is not None and on and planner.is_due(collection, at, self._counter.time)

    def span(self, name: str) -> AbstractContextManager[Any]:
        """Put the time spent in a `with` block on the profiler's timeline, from any thread."""
        return self._profiler.span(name) if self._profiler else nullcontext()

    @guarded_for_user
    def export_collections(self) -> None:
        """Rewrite the collections file. The hook does so by itself when they have changed."""
        if self._recorder:
            self._recorder.export_collections()

    @guarded_for_user
    def flush(self) -> None:
        """Wait until readers can see every scalar, and every step that is complete."""
        if self._recorder:
            self._recorder.flush()
            self._faults.raise_if_strict()

    @guarded_for_user
    def close(self) -> None:
        """Write what is left and mark the run as ended. Runs by itself when Python exits."""
        sigterm.stand_still()
        if not self._closed:
            closing.despite_ctrl_c(self._close)
            self._faults.raise_if_strict()

    def __enter__(self: AnyHook) -> AnyHook:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A hook may ride along in a Dataset or a trainer that is pickled or copied. Its copy must
        # not write into the same run.
        return (_inert_copy, (type(self), self.out_dir))

    # For adapters to override.

    def _worker(self) -> settings.Worker:
        return settings.Worker.from_environment()

    def _versions(self) -> dict[str, str]:
        return {"smdebug_lite": VERSION}

    def _saves_tensors(self) -> bool:
        recorder = self._recorder
        return recorder is not None and (not recorder.follower or recorder.expects_shards)

    def _is_in_helper_process(self) -> bool:
        return lifetime.is_reimporting_main()

    def _is_one_number(self, value: Any) -> bool:
        try:
            array = storable(value)
        except SMDebugTypeError:
            return False
        return array.size == 1 and array.dtype.kind in "biuf"

    def _snapshot(self, value: Any) -> Any:
        return storable(value).copy()

    def _detach(self) -> None:
        """Hand over what is still owed, and take everything off the user's objects."""

    def _hand_over_owed(self) -> None:
        """Hand over what is held back, as SIGTERM ends the job. On a thread of its own."""
        for name, (value, collections) in self._early.copy().items():
            self._save_into(name, value, map(self.get_collection, collections))

    # For adapters to call.

    def _begin_step(self) -> OpenStep | None:
        """End the current step and begin the next. Returns it if anything is due."""
        if stopped := self._due_stop(self.mode):
            self.close()
            raise stopped
        recorder = self._recorder
        if self._current and recorder:
            recorder.end(self._current)
        self._current = None
        sigterm.stand_still()
        first = self._counter.at is None
        at = self._counter.advance(self.mode)
        if self._profiler:
            self._profiler.begin_step(at.mode, at.step, at.mode_step)
        if recorder:
            if self._saves_tensors() and (plan := self._planner.plan(at, self._counter.time)):
                self._current = recorder.open(at, self._counter.time_us, plan)
            while first and self._early:
                name, (value, collections) = self._early.popitem()
                self.save_tensor(name, value, collections)
        return self._current

    def _due_stop(self, mode: ModeKeys) -> TrainingStopped | None:
        """What to raise, if the job should not begin a step in this mode."""
        return self._stop.due(mode) if self._stop and self._stop.requested else None

    def _check_before_first_step(self) -> None:
        """Warn of a collection that can save nothing, which is known no sooner."""
        on = None if self._planner.save_all else self._planner.switched_on
        settings.check_collections(self.collection_manager, on, self._filled, self._faults)

    def _save_into(self, name: str, value: Any, collections: Iterable[Any]) -> None:
        """Save a tensor at the current step as a member of these collections, due or not."""
        keep = self._planner.plan_for_any_name(collections)[name]
        if keep and (step := self._open_current()) and self._recorder:
            self._recorder.save(step, keep, value)

    def _open_current(self) -> OpenStep | None:
        if self._current is None and self._recorder:
            at = self._counter.at or self._counter.upcoming(self.mode)
            self._current = self._recorder.open(at, self._counter.time_us or now_us(), None)
        return self._current

    def _is_recording(self) -> bool:
        if self._closed and not self._foreign:
            self._faults.notice("closed", "The hook is closed, so what it is given now is lost.")
        return self._recorder is not None

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        worker = self._worker()
        self.worker = worker.name
        attempt = Attempt(0, worker.name, "", 0, None, now_us())
        active = not (self.dry_run or self._foreign)
        writers = worker.world_size if self.include_workers == "all" else 1
        self.collection_manager.set_num_workers(writers)
        follower, to = worker.rank >= writers, self._to
        if active and (claimed := to.claim(worker, resume, optional=follower)):
            store, attempt = claimed
            attempt.versions = self._versions()
            exports = to.exports(worker, self._faults)
            parts = self._planner, exports, self._faults, max_buffer_bytes, self._copier
            self._recorder = Recorder(store, attempt, *parts, follower)
            self._recorder.writer.cap = to.cap(store, attempt, self._faults)
        self._counter = StepCounter(attempt)
        if active:
            lifetime.watch_over(self, lifetime.Endings(self.close, self._on_sigterm, self._disown))
            self._stop = StopWatch(to.folder, worker, self._counter, self._salvage)
            self._profiler = Profiler(
                to.folder,
                self._faults,
                rank=worker.rank if worker.world_size > 1 else None,
                tensorboard_dir=to.boards,
                always=self._always_profiles,
            )
        if self._profiler and worker.rank == 0:
            announcing.start(attempt, to, self._profiler, self._always_profiles)

    def _salvage(self) -> None:
        """End the run from another thread, while the training thread hangs."""
        for part in (self._recorder, self._profiler):
            if part:
                part.close()

    def _on_sigterm(self) -> None:
        closing.before_sigterm(self._hand_over_owed, self._recorder, self._profiler)

    def _disown(self) -> None:
        """In a forked child, which has none of our threads: leave the run to the parent."""
        self._recorder = self._profiler = self._current = self._stop = None
        self._foreign = True

    def _close(self) -> None:
        self._closed, recorder = True, self._recorder
        self._was_profiled = bool(self._profiler and self._profiler.enabled)
        closing.run_all([self._detach, self._end_last_step], self._faults)
        self._close_parts()
        if recorder:
            self._summarise(recorder)

    def _close_parts(self) -> None:
        closers = [part.close for part in (self._stop, self._profiler, self._recorder) if part]
        closing.run_all([*closers, self._to.places.release], self._faults)
        self._recorder = self._profiler = self._stop = None
        lifetime.forget(self)

    def _end_last_step(self) -> None:
        BaseHook._hand_over_owed(self)
        if self._recorder:
            self._recorder.expect_no_more_steps()
        if (step := self._open_current()) and self._recorder:
            self._recorder.end(step)
        self._current = None

    def _summarise(self, recorder: Recorder) -> None:
        seen = self._counter.at is not None
        announcing.end(recorder, self.out_dir, seen, self._was_profiled, self._no_step_advice)


def _inert_copy(kind: type[AnyHook], out_dir: str) -> AnyHook:
    latest = lifetime.latest_hook()
    hook = kind(out_dir, dry_run=True)
    lifetime.set_hook(latest)
    return hook


def get_hook(
    kind: type[AnyHook], config_path: str | os.PathLike[str] | None, create: bool
) -> AnyHook | None:
    """The latest hook; else, on request, one from the config if any is named or present."""
    if not environment.smdebug_enabled():
        return None
    hook = lifetime.latest_hook()
    if hook is None and create and find_config(config_path):
        hook = kind.create_from_json_file(config_path)
    return hook
