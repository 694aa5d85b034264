"""Counting steps, and deciding once a step what is due.

Patterns run once per name: a plan keeps its answers, and is reused for as long as the due
collections stay as they were.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

from smdebug_lite.core import changes
from smdebug_lite.core.clock import unix_us
from smdebug_lite.core.collection import (
    SCALAR_COLLECTIONS,
    TRAINING_COLLECTIONS,
    Collection,
    CollectionKeys,
    CollectionManager,
)
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patterns import finder
from smdebug_lite.core.records import Keep, StepId
from smdebug_lite.core.reduction_config import Reduction, ReductionConfig
from smdebug_lite.core.save_config import SaveConfig, SaveConfigMode, StepTime
from smdebug_lite.storage.attempts import Attempt

# Quicker than their usual forms, which run Python of their own.
_GLOBAL, _make = ModeKeys.GLOBAL, tuple.__new__

_MAX_PLANS = 32
_MAX_NAMES = 200_000
_DEFAULT_SCHEDULE = SaveConfigMode()
_RAW = ReductionConfig(save_raw_tensor=True)


class StepCounter:
    """Keeps its counts in an Attempt, so that a resumed job can go on from them.

    `at` is the latest step, and `began` its reading of `perf_counter`.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.at: StepId | None = None
        self.began = 0.0
        self.attempt = attempt
        self._first = 0.0
        self._began_by_mode: dict[str, float | None] = {}
        # The step before, when that began, and when the one before in the same mode did.
        self._before: tuple[StepId | None, float, float | None] = None, 0.0, None

    @property
    def time_us(self) -> int:
        """When the latest step began; before the first, now."""
        return unix_us(self.began if self.at else perf_counter())

    @property
    def time(self) -> StepTime | None:
        """What a schedule needs to know of the latest step."""
        if self.at is None:
            return None
        now, previous, first = self.began, self._before[2], self._first
        earlier = None if previous is None else unix_us(previous) / 1e6
        return StepTime(unix_us(now) / 1e6, earlier, unix_us(first) / 1e6)

    def upcoming(self, mode: ModeKeys) -> StepId:
        """The step that would begin next in this mode."""
        step = self.attempt.next_step
        mode_step = step if mode is _GLOBAL else self.attempt.next_mode_steps.get(mode._name_, 0)
        return StepId(step, mode, mode_step)

    def advance(self, mode: ModeKeys) -> StepId:
        """Begin the next step."""
        attempt, name, by_mode = self.attempt, mode._name_, self._began_by_mode
        step, mode_steps = attempt.next_step, attempt.next_mode_steps
        mode_step = step if mode is _GLOBAL else mode_steps.get(name, 0)
        self._before = self.at, self.began, by_mode.get(name)
        self.began = by_mode[name] = perf_counter()
        if self.at is None:
            self._first = self.began
        at = self.at = _make(StepId, (step, mode, mode_step))
        attempt.next_step, mode_steps[name] = step + 1, mode_step + 1
        return at

    def renumber(self, mode: ModeKeys, mode_step: int) -> None:
        """Give the mode's next step this number. Global steps go on as before."""
        if self.attempt.next_mode_steps.get(mode._name_) != mode_step:
            self.attempt.next_mode_steps[mode._name_] = mode_step
            changes.note()

    def skip(self, count: int) -> None:
        """Count steps that ran in one call with the latest, and are taken to share its time."""
        if at := self.at:
            self.at = StepId(at.step + count, at.mode, at.mode_step + count)
            self.attempt.next_step += count
            self.attempt.next_mode_steps[at.mode._name_] += count

    def retreat(self) -> None:
        """Take back the latest `advance`, for a step that found no data."""
        if at := self.at:
            self.attempt.next_step = at.step
            self.attempt.next_mode_steps[at.mode._name_] = at.mode_step
            self.at, self.began, self._began_by_mode[at.mode._name_] = self._before
            changes.note()

    def last_mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode that has had one; for GLOBAL, the latest of all."""
        last = {ModeKeys[name]: step - 1 for name, step in self.attempt.next_mode_steps.items()}
        return last | {ModeKeys.GLOBAL: self.attempt.next_step - 1}


class Wish(NamedTuple):
    """A due collection, frozen."""

    name: str
    patterns: tuple[str, ...]
    tensor_names: frozenset[str]
    raw: bool
    shape: bool
    reductions: tuple[Reduction, ...]
    histogram: bool


class Plan(dict[str, Keep | None]):
    """`plan[name]` is what to keep of that tensor, or None. It is true even while empty."""

    def __init__(self, wishes: tuple[Wish, ...]) -> None:
        super().__init__()
        self.wishes = wishes
        self._searches = [[finder(p) for p in wish.patterns] for wish in wishes]
        self._memo: dict[Hashable, Any] = {}
        self._members: dict[tuple[str, str], Keep | None] = {}

    def __bool__(self) -> bool:
        return True

    def __missing__(self, name: str) -> Keep | None:
        if len(self) >= _MAX_NAMES:  # Names that hold a counter must not fill the memory.
            self.clear()
        keep = self[name] = _combine(name, self._wishes_for(name))
        return keep

    def wants(self, name: str) -> bool:
        """Whether `name` would be kept. For names that may never occur: it is not remembered."""
        return bool(self._wishes_for(name))

    def member(self, name: str, collection: str) -> Keep | None:
        """As `plan[name]`, for a tensor that belongs to `collection` whatever its name."""
        key = (name, collection)
        if key not in self._members:
            if len(self._members) >= _MAX_NAMES:
                self._members.clear()
            self._members[key] = _combine(name, self._wishes_for(name, collection))
        return self._members[key]

    def memo(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """For an adapter to remember a decision that holds as long as this plan does."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def _wishes_for(self, name: str, collection: str | None = None) -> list[Wish]:
        return [
            wish
            for wish, searches in zip(self.wishes, self._searches, strict=True)
            if wish.name == collection
            or name in wish.tensor_names
            or any(search(name) for search in searches)
        ]


def _combine(name: str, wishes: list[Wish]) -> Keep | None:
    if not wishes:
        return None
    # TensorBoard groups a tensor under its first collection, and "all" says the least.
    wishes.sort(key=lambda wish: (wish.name == CollectionKeys.ALL, not wish.histogram))
    return Keep(
        name,
        collections=tuple(wish.name for wish in wishes),
        raw=any(wish.raw for wish in wishes),
        shape=any(wish.shape for wish in wishes),
        reductions=tuple(dict.fromkeys(r for wish in wishes for r in wish.reductions)),
        histogram=any(wish.histogram for wish in wishes),
        metric=any(wish.name in SCALAR_COLLECTIONS for wish in wishes),
    )


class Planner:
    """Holds a hook's settings on what to save and when, all of which may change as it runs."""

    def __init__(
        self,
        manager: CollectionManager,
        switched_on: list[str],
        save_all: bool,
        save_config: SaveConfig,
        reduction_config: ReductionConfig | None,
        histograms: bool,
    ) -> None:
        self.manager = manager
        self.switched_on = switched_on
        self.save_all = save_all
        self.save_config = save_config
        self.reduction_config = reduction_config
        self.plans_made = 0  # Grows whenever collections may have changed.
        self._histograms = histograms
        self._plans: dict[tuple[Wish, ...], Plan] = {}

    def is_on(self, name: str) -> bool:
        """Whether a collection is saved at all."""
        return self.save_all or name in self.switched_on

    def is_due(self, collection: Collection, at: StepId, time: StepTime | None) -> bool:
        """Whether a collection's schedule picks this step."""
        if collection.name in TRAINING_COLLECTIONS and at.mode in (ModeKeys.EVAL, ModeKeys.PREDICT):
            return False
        return self._schedule(collection, at.mode).should_save_step(at.mode_step, time)

    def plan(self, at: StepId, time: StepTime | None) -> Plan | None:
        """The plan for this step; None if nothing is due."""
        # Most collections share the hook's schedule, which is therefore asked only once.
        shared = self._schedule(None, at.mode).should_save_step(at.mode_step, time)
        due = [
            collection
            for name, collection in self.manager.collections.items()
            if (shared or collection.save_config)
            and self.is_on(name)
            and not collection.is_empty()
            and self.is_due(collection, at, time)
        ]
        return self._plan_of(map(self._wish, due)) if due else None

    def first_step_from(self, mode: ModeKeys, step: int) -> float:
        """Before the step of this mode that it gives, and from this one on, nothing is due."""
        own = (c for c in self.manager.collections.values() if c.save_config)
        return min(self._schedule(c, mode).first_step_from(step) for c in (None, *own))

    def plan_for_any_step(self, mode: ModeKeys) -> Plan:
        """All that a step of this mode may ask for, whatever the schedules."""
        skipped = TRAINING_COLLECTIONS if mode in (ModeKeys.EVAL, ModeKeys.PREDICT) else ()
        return self._plan_of(
            self._wish(collection)
            for name, collection in self.manager.collections.items()
            if self.is_on(name) and name not in skipped and not collection.is_empty()
        )

    def plan_for_any_name(self, collections: Iterable[Collection]) -> Plan:
        """A plan that puts whatever it is asked about into these collections."""
        wishes = (
            self._wish(c)._replace(patterns=("",), tensor_names=frozenset()) for c in collections
        )
        return self._plan_of(wishes)

    def describe(self) -> dict[str, Any]:
        """The collections file's content, with the hook's settings filled in where they apply."""
        content = self.manager.to_json_dict()
        for name, entry in content["collections"].items():
            collection = self.manager.collections[name]
            entry["reduction_config"] = self._reductions(collection).to_json_dict()
            entry["save_config"] = {
                mode.name: self._schedule(collection, mode).to_json_dict() for mode in ModeKeys
            }
        return content

    def _plan_of(self, wishes: Iterable[Wish]) -> Plan:
        key = tuple(wishes)
        if key not in self._plans:
            if len(self._plans) >= _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = Plan(key)
            self.plans_made += 1
        return self._plans[key]

    def _schedule(self, collection: Collection | None, mode: ModeKeys) -> SaveConfigMode:
        own = collection.save_config if collection else None
        return (
            (own.mode_save_configs[mode] if own else None)
            or self.save_config.mode_save_configs[mode]
            or _DEFAULT_SCHEDULE
        )

    def _reductions(self, collection: Collection) -> ReductionConfig:
        inherited = None if collection.name in SCALAR_COLLECTIONS else self.reduction_config
        return collection.reduction_config or inherited or _RAW

    def _wish(self, collection: Collection) -> Wish:
        config = self._reductions(collection)
        reductions = tuple(config.operations())
        scalar = collection.name in SCALAR_COLLECTIONS
        raw = scalar or config.save_raw_tensor or not (reductions or config.save_shape)
        return Wish(
            collection.name,
            tuple(collection.include_regex),
            frozenset(collection.tensor_names),
            raw,
            config.save_shape,
            reductions,
            self._histograms and raw and collection.save_histogram,
        )
