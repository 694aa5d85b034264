"""One of the two runs, as it stood when the comparison began, and how their steps are paired."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patterns import finder
from smdebug_lite.core.vitals import ACTIVATIONS, PARAMETERS, STEPS
from smdebug_lite.detectors.source import Source, in_written_order
from smdebug_lite.diff import order
from smdebug_lite.diff.order import GRADIENT, Stage
from smdebug_lite.trials import Trial
from smdebug_lite.trials.saved_steps import Names, Part
from smdebug_lite.trials.vitals import Vitals

GLOBAL, TRAIN = ModeKeys.GLOBAL, ModeKeys.TRAIN

# Captures depend on what the recorder noticed, and Keras' `batch` only counts.
_NOT_VALUES = re.compile(r"capture/|(val_)?batch$")
_MODE_SLOTS = 8
# A class's own name may hold underscores, as in `Res_Net_v2`.
_MORE_OF_CLASS = re.compile(r"(_([A-Z][^_.]*|v?\d+)(?=_))*")


class Rows(NamedTuple):
    """A series. A key names a step in a way that both runs share; `steps` are global."""

    keys: np.ndarray
    steps: np.ndarray
    values: np.ndarray


def mode_and_step(key: int) -> tuple[str, int]:
    """What a key stands for."""
    step, mode = divmod(int(key), _MODE_SLOTS)
    return ModeKeys(mode).name, step


class Side:
    """Tensors, scalars and vitals whose names match `ignored` are not there."""

    def __init__(self, label: str, run: str | os.PathLike[str] | Trial, ignored: list[str]):
        self.label = label
        self.source = source = Source(run)
        source.require_data()
        source.refresh()
        self.run = source.run
        self.attempts = source.attempts()
        self.resumptions = max((attempt.number for attempt in self.attempts), default=0)
        self._ignored = list(map(finder, ignored))
        self._by_global_step = False
        self._unset_mode = GLOBAL
        self._stages: dict[str, Stage] = {}
        self._orders: dict[Names, list[tuple[str, Stage]]] = {}
        self._tables: dict[tuple[str, str | None], Vitals] = {}
        self._saved = [name for name in source.names() if not _NOT_VALUES.match(name)]
        self.names = set(filter(self.wants, self._saved))
        self.run.vitals.refresh()

    def wants(self, name: str) -> bool:
        """Whether a name is to be compared."""
        return not any(find(name) for find in self._ignored)

    @cached_property
    def roots(self) -> list[str]:
        """The classes of its PyTorch models, as they lead the names of parameters."""
        parameters, modules = [], set()
        for name in self._saved:
            parsed = order.parse(name)
            if parsed.is_activation:
                modules.add(parsed.path)
            elif parsed.before or self.source.in_collection(name, ("weights", "biases")):
                parameters += [] if "/" in parsed.path or parsed.after else [parsed.path]
        groups: dict[str, list[str]] = {}
        for name in parameters:
            if match := re.match(r"(_*[^_.]+)_", name):
                groups.setdefault(match[1], []).append(name)
        roots = set()
        for first, names in groups.items():
            words = (_MORE_OF_CLASS.match(name, len(first)) for name in names)
            roots.add(first + min((match[0] for match in words if match), key=len))
        classes = (m for m in modules if re.fullmatch(r"_*[A-Z]\w*", m) and "loss" not in m.lower())
        called = (m for m in classes if {f"{m}_input_0", f"{m}_output_0"} & self.names)
        return sorted(roots or called, key=lambda root: (-len(root), root))

    def stage(self, name: str) -> Stage:
        """The part that a tensor or scalar plays in a step."""
        if name not in self._stages:
            self._stages[name] = order.stage_of(
                name, self.roots, lambda *among: self.source.in_collection(name, among)
            )
        return self._stages[name]

    def parse(self, name: str) -> order.Parsed:
        """A tensor's name in its parts."""
        return order.parse(name, self.roots)

    def in_order(self, part: Part) -> list[tuple[str, Stage]]:
        """A part's tensors with their stages, in the order of execution."""
        if part.names not in self._orders:
            written = in_written_order(part.names)
            ordered = order.in_execution_order(written, self.stage, self.roots, part.sealed)
            self._orders[part.names] = [entry for entry in ordered if entry[0] in self.names]
        return self._orders[part.names]

    def names_in_order(self) -> list[str]:
        """All its tensors, each where it first comes in a step, and then its scalars."""
        steps = map(self.parts, self.source.steps_after(-1))
        listings = {part.names: part for parts in steps for part in parts.values()}
        names = dict(entry for part in listings.values() for entry in self.in_order(part))
        return [*names, *sorted(self.names - names.keys())]

    def parameters(self) -> set[str]:
        """The saved tensors that are a model's parameters."""
        stages = (Stage.WEIGHTS, Stage.UPDATED_WEIGHTS)
        return {n for n in self.names if not n.startswith(GRADIENT) and self.stage(n) in stages}

    def vitals(self, table: str, worker: str | None = None) -> Vitals:
        """A table of vitals, which may be empty."""
        if worker not in self.run.vitals.workers():
            worker = None
        if (table, worker) not in self._tables:
            self._tables[table, worker] = self.run.vitals.table(table, worker)
        return self._tables[table, worker]

    def layers(self) -> list[str]:
        """The names in its tables of activations and of parameters."""
        names = (*self.vitals(ACTIVATIONS).layers, *self.vitals(PARAMETERS).layers)
        return list(filter(self.wants, dict.fromkeys(names)))

    @cached_property
    def modes(self) -> set[ModeKeys]:
        """The modes in which it recorded anything."""
        modes = {at.mode for at in self.run.table.places.values()}
        modes.update(*(series.modes for series in self.run.all_series()))
        return modes | ({TRAIN} if len(self.vitals(STEPS)) else set())

    def length(self, mode: ModeKeys | None = None) -> int | None:
        """How many steps the job made, in all or in a mode, if it says so."""
        if not self.attempts:
            return None
        last = self.attempts[-1]
        return last.next_step if mode is None else last.next_mode_steps.get(mode.name, 0)

    def key(self, mode: Any, mode_step: Any, step: Any) -> Any:
        """The key of a step, or of arrays of them. `mode` is a mode's number."""
        if self._by_global_step:
            return step * _MODE_SLOTS + GLOBAL.value
        shift = (mode == GLOBAL.value) * (self._unset_mode.value - GLOBAL.value)
        return mode_step * _MODE_SLOTS + mode + shift

    @cached_property
    def saved_steps(self) -> dict[int, int]:
        """The global step of each complete saved step, by key. Of a repeated one, the latest."""
        places = map(self.run.table.places.__getitem__, self.source.steps_after(-1))
        return {self.key(at.mode.value, at.mode_step, at.step): at.step for at in places}

    def series(self, name: str, worker: str | None) -> Rows:
        """A scalar's values. smdebug keeps them among the tensors of its saved steps."""
        if by_worker := self.run.scalars.get(name):
            series = by_worker.get(worker or min(by_worker))
            blocks = list(series.since(0)) if series else []
            mode, mode_step, step, values = (
                np.concatenate([rows[field] for rows in blocks] or [np.empty(0, np.int64)])
                for field in ("mode", "mode_step", "step", "value")
            )
            # A running job may yet replace its latest step's value.
            kept = slice(None) if self.source.ended else step < step.max(initial=0)
            keys = self.key(mode.astype(np.int64), mode_step, step)
            return Rows(keys[kept], step[kept], values[kept])
        found = []
        for key, saved in self.saved_steps.items():
            if self.part_with(name, saved, worker, raw=True):
                value = self.source.trial.tensor(name).value(saved, worker=worker)
                found += [(key, saved, value.reshape(-1)[0])] if value.size == 1 else []
        return Rows(*(np.array([row[n] for row in found], kind) for n, kind in _ROW_TYPES))

    def parts(self, step: int) -> dict[str, Part]:
        """Each worker's part of a saved step."""
        return self.run.table.parts[step]

    def part_with(self, name: str, step: int, worker: str | None, raw: bool = False) -> Part | None:
        """The part of a step that lists a tensor: that worker's, or else the first's."""
        parts = self.parts(step)
        chosen: Iterable[Part | None] = (parts.get(worker),) if worker else parts.values()
        part = next((part for part in chosen if part and name in part.names.tensors), None)
        return part if part and (not raw or part.has_value(name)) else None


_ROW_TYPES = ((0, np.int64), (1, np.int64), (2, None))


def pair_steps(a: Side, b: Side) -> str | None:
    """Steps are paired by mode. If just one run sets modes, choose another way, and say which."""
    for plain, other in ((a, b), (b, a)):
        if plain.modes == {GLOBAL} and other.modes and GLOBAL not in other.modes:
            length = plain.length()
            trains_alone = length is not None and length == other.length(TRAIN)
            if other.modes == {TRAIN} or trains_alone:
                plain._unset_mode = TRAIN
                return f"{plain.label} sets no modes, so its steps are taken for TRAIN steps."
            plain._by_global_step = other._by_global_step = True
            return f"{plain.label} sets no modes, so steps are paired by their global numbers."
    return None


def in_step(a: Side, b: Side, key: Any, step_a: Any, step_b: Any) -> Any:
    """Whether two steps of one key compare: an evaluation must come after as much training.

    That shows in its global number, unless a job was resumed. It also takes arrays.
    """
    trains = np.isin(key % _MODE_SLOTS, (TRAIN.value, GLOBAL.value))
    return trains | (step_a == step_b) | bool(a.resumptions or b.resumptions)


def shared_steps(a: Side, b: Side) -> list[tuple[int, int]]:
    """A's global number and the key of each saved step that compares, in order."""
    keys = np.array([key for key in a.saved_steps if key in b.saved_steps], np.int64)
    of_a, of_b = (np.array([side.saved_steps[key] for key in keys.tolist()]) for side in (a, b))
    kept = in_step(a, b, keys, of_a, of_b)
    return sorted(zip(of_a[kept].tolist(), keys[kept].tolist(), strict=True))


def shared_workers(a: Side, b: Side) -> list[str | None]:
    """The workers to compare one by one. None stands for the whole run."""
    workers = a.run.workers()
    return [*workers] if len(workers) > 1 and workers == b.run.workers() else [None]
