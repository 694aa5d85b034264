"""What differs around the values: shapes, settings, versions, and time per phase."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from smdebug_lite.core.collection import Collection
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.vitals import PARAMETERS, PHASE_OF_SPAN, STEPS, StepVitals
from smdebug_lite.detectors.profiles import Spans, step_mode, step_of
from smdebug_lite.diff.order import is_learning_rate
from smdebug_lite.diff.results import Contrast
from smdebug_lite.diff.sides import Side
from smdebug_lite.diff.values import same_shape, told_apart
from smdebug_lite.diff.walk import Walk
from smdebug_lite.profiler.thinning import COMMUNICATION_PHASE

_PHASES = [f.removesuffix("_seconds") for f in StepVitals._fields if f.endswith("_seconds")]
_SPAN_PHASES = {**PHASE_OF_SPAN, COMMUNICATION_PHASE: "communication"}
_MAX_SPANS = 20_000
# How much the records of equal tensors may differ in length; the second if only one has a seal.
_SLACK_BYTES = (2, 14)
_MAX_LOOKS = 20


def shapes(walk: Walk) -> list[Contrast]:
    """Differing shapes, sizes and dtypes."""
    found = {
        d.place.name: Contrast(d.place.name, d.gap.shape_a, d.gap.shape_b)
        for d in walk.differences
        if d.gap.in_shape
    }
    # The rest of the step that differs: its index shows which tensors are worth a look.
    looks = 0
    for pair in walk.pairs_of_step(walk.first_pair) if walk.first_pair else ():
        if pair.a.name in found or pair.a.name in walk.unreadable:
            continue
        if not (pair.a.lists_shape and pair.b.lists_shape):
            of_a, of_b = pair.a.bytes_of_content(), pair.b.bytes_of_content()
            slack = _SLACK_BYTES[pair.a.part.sealed != pair.b.part.sealed]
            if of_a is None or of_b is None or abs(of_a - of_b) <= slack or looks == _MAX_LOOKS:
                continue
            looks += 1
        a, b = pair.a.shape(), pair.b.shape()
        if a is not None and b is not None and not same_shape(a, b):
            found[pair.a.name] = Contrast(pair.a.name, a, b)
    sizes_a, sizes_b = (side.vitals(PARAMETERS).sizes for side in (walk.a, walk.b))
    for name, other in walk.pairing.layers.items():
        counts = sizes_a.get(name), sizes_b.get(other)
        if all(counts) and counts[0] != counts[1]:
            found[name] = Contrast(name, *(f"{count:,} elements" for count in counts))
    return list((walk.dtypes | found).values())


def settings(walk: Walk) -> list[Contrast]:
    """How the jobs and their recording were set up differently."""
    a, b = walk.a, walk.b
    known = (found for found in _contrasts(_job(a), _job(b)) if None not in found)
    found = [*known, *_learning_rate(walk)]
    used_a, used_b = _used_collections(a), _used_collections(b)
    own = [", ".join(sorted(x.keys() - y.keys())) for x, y in ((used_a, used_b), (used_b, used_a))]
    if any(own):
        found.append(Contrast("collections in one run", own[0] or None, own[1] or None))
    modes = sorted(a.modes & b.modes, key=lambda mode: mode.value)
    # Most collections share their settings, and then a line is enough for all of them.
    grouped: dict[Contrast, list[str]] = defaultdict(list)
    for name in used_a.keys() & used_b.keys():
        for contrast in _contrasts(_saving(used_a[name], modes), _saving(used_b[name], modes)):
            grouped[contrast].append(name)
    for (name, x, y), owners in sorted(grouped.items(), key=lambda entry: entry[0].name):
        found.append(Contrast(f"{name} of {', '.join(sorted(owners))}", x, y))
    return found


def versions(a: Side, b: Side) -> list[Contrast]:
    """The libraries whose versions differ. smdebug's own runs do not say theirs."""
    if not (a.attempts and b.attempts):
        writers = ({"recorded by": "smdebug_lite" if s.attempts else "smdebug"} for s in (a, b))
        return _contrasts(*writers)
    found = []
    for side in (a, b):
        seen: dict[str, dict[str, None]] = defaultdict(dict)
        for attempt in side.attempts:
            for library, version in attempt.versions.items():
                seen[library][version] = None
        found.append({library: ", ".join(own) for library, own in seen.items()})
    return _contrasts(*found)


def seconds(a: Side, b: Side) -> list[Contrast]:
    """The median time of each phase of a training step, measured in the same way in both."""
    both_watched = len(a.vitals(STEPS)) and len(b.vitals(STEPS))
    if not (both_watched or (a.source.has_profiles() and b.source.has_profiles())):
        return []
    of_a, of_b = map(_seconds_in_vitals if both_watched else _seconds_in_timeline, (a, b))
    return [
        Contrast(phase, of_a[phase], of_b[phase])
        for phase in _PHASES
        if phase in of_a and phase in of_b and (of_a[phase] or of_b[phase])
    ]


def _contrasts(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Contrast]:
    return [Contrast(key, a.get(key), b.get(key)) for key in {**a, **b} if a.get(key) != b.get(key)]


def _job(side: Side) -> dict[str, Any]:
    modes = sorted(side.modes, key=lambda mode: mode.value)
    return {
        "workers": side.run.job.num_workers,
        "modes": ", ".join(mode.name for mode in modes),
        "steps": side.length() if side.source.ended else "still running",
        "resumed": side.resumptions,
        "vitals": "yes" if len(side.vitals(STEPS)) else "no",
    }


def _learning_rate(walk: Walk) -> list[Contrast]:
    """Where the rates first differ, which may be after the values do."""
    for track in walk.tracks:
        if is_learning_rate(track.place.name) and len(rows := track.differing()):
            gap, when = track.gap(int(rows[0])), track.place_of(int(rows[0])).when
            return [Contrast(f"learning rate at {when}", *told_apart(gap.a, gap.b))]
    for pair in walk.pairs_of_step(walk.first_pair) if walk.first_pair else ():
        if is_learning_rate(pair.a.name) and (outcome := walk.examine(pair)) and outcome.gap:
            rates = told_apart(outcome.gap.a, outcome.gap.b)
            return [Contrast(f"learning rate at {pair.place().when}", *rates)]
    return []


def _used_collections(side: Side) -> dict[str, Collection]:
    return {
        name: collection
        for name, collection in sorted(side.run.job.collections.items())
        if not side.names.isdisjoint(collection.tensor_names)
    }


def _saving(collection: Collection, modes: list[ModeKeys]) -> dict[str, str]:
    found = {}
    if collection.reduction_config:
        config = collection.reduction_config.to_json_dict()
        forms = [config["reductions"], "shape" * config["save_shape"]]
        raw = config["save_raw_tensor"] or not any(forms)
        found["form"] = ",".join(filter(None, ["raw" * raw, *forms]))
    if collection.save_config:
        by_mode = collection.save_config.to_json_dict()
        texts = {
            mode.name: " ".join(
                f"{key}={value!s:.40}"
                for key, value in (by_mode.get(mode.name) or {}).items()
                if value
            )
            for mode in modes or [ModeKeys.GLOBAL]
        }
        shared = set(texts.values())
        listed = "; ".join(f"{mode} {text}" for mode, text in texts.items())
        found["schedule"] = shared.pop() if len(shared) == 1 else listed
    return found


def _seconds_in_vitals(side: Side) -> dict[str, float]:
    vitals = side.vitals(STEPS)
    columns = {p: vitals[f"{p}_seconds"] for p in _PHASES if f"{p}_seconds" in vitals.columns}
    measured = {phase: column[np.isfinite(column)] for phase, column in columns.items()}
    return {phase: float(np.median(column)) for phase, column in measured.items() if len(column)}


def _seconds_in_timeline(side: Side) -> dict[str, float]:
    totals: dict[str, dict[object, float]] = defaultdict(lambda: defaultdict(float))
    for event in islice(Spans(side.source.profiler_dir).new(last=True), _MAX_SPANS):
        is_step = step_mode(event) in ("TRAIN", "GLOBAL")
        if phase := "step" if is_step else _SPAN_PHASES.get(event.event_phase):
            totals[phase][event.node_id, step_of(event)] += event.duration / 1e6
    training = totals["step"].keys()
    kept = {p: [s for step, s in own.items() if step in training] for p, own in totals.items()}
    return {phase: statistics.median(times) for phase, times in kept.items() if times}
