"""From a run to the rows of its page."""

from __future__ import annotations

import numpy as np

from smdebug_lite.report import boosting, layers, recording, system, timing
from smdebug_lite.report.curves import Curves
from smdebug_lite.report.evidence import Evidence
from smdebug_lite.report.reading import Reading
from smdebug_lite.report.rows import Card, Chart, HeatMaps, Page, Section
from smdebug_lite.report.thinning import STEPS_AROUND
from smdebug_lite.report.verdict import verdict
from smdebug_lite.report.wording import shown

# These happen at a step, and so are drawn close up.
_NAN = "NonFiniteOrigin"
_EVENTS = ("Divergence", "LossSpike", _NAN)


def build_page(reading: Reading) -> Page:
    """All that the page shows, as plain values."""
    source = reading.source
    with np.errstate(all="ignore"):
        curves, maps, when = Curves(reading), layers.heat_maps(reading), system.times(reading)
        training = curves.section()
        found = [
            training,
            boosting.section(source),
            layers.section(reading, maps),
            timing.section(reading, curves),
            system.section(reading, when),
            recording.section(reading),
        ]
        answer = verdict(reading, Evidence(reading, curves, maps).of)
        sections = [section for section in found if section]
        facts = _facts(reading, training, when)
    extent = _extent(sections, [card.at for card in answer.cards if card.at is not None])
    for card in answer.cards:
        card.window = _window(card, extent)
    name, state = source.trial.name, _state(reading)
    return Page(name, source.path, state, facts, reading.axis.name, extent, answer, sections)


def _state(reading: Reading) -> str:
    if not reading.source.ended:
        return "not ended"
    latest = {attempt.worker: attempt for attempt in reading.source.attempts()}
    return "cut off" if any(a.end_us is None for a in latest.values()) else "ended"


def _facts(reading: Reading, training: Section, when: system.Times | None) -> list[tuple[str, str]]:
    facts = []
    if own := reading.steps_of():
        facts.append(("Training steps", shown(len(own), "count")))
    elif saved := reading.source.steps_after(-1):
        facts.append(("Saved steps", shown(len(saved), "count")))
    if isinstance(loss := training.blocks[0], Chart):
        values = loss.curves[0].values.tolist()
        facts.append(("Loss", " → ".join(map(shown, values[:1] + values[1:][-1:]))))
    if own and (median := timing.median_step(own)) is not None:
        facts.append(("Median step", shown(median, "seconds")))
    if when and when.end > when.start:
        facts.append(("Duration", shown(when.end - when.start, "seconds")))
    if (workers := max(len(reading.workers), len(reading.source.run.job.workers))) > 1:
        facts.append(("Workers", shown(workers, "count")))
    return facts


def _extent(sections: list[Section], marks: list[int]) -> tuple[float, float]:
    steps = [np.array(marks)]
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Chart) and block.form != "histogram":
            steps += [curve.steps for curve in block.curves]
        elif isinstance(block, HeatMaps):
            steps += [heat.steps for heat in block.maps]
    known = np.concatenate(steps).astype(float)
    return (float(known.min()), float(known.max())) if len(known) else (0, 1)


def _window(card: Card, extent: tuple[float, float]) -> tuple[float, float]:
    if card.at is None or card.finding.rule not in _EVENTS:
        return extent
    first = max(card.at - STEPS_AROUND, extent[0])
    ends = [e.at for e in (card, *card.consequences) if e.finding.rule == _NAN and e.at is not None]
    # After a NaN there is nothing more to see.
    last = max(ends) + max(10, (max(ends) - first) / 4) if ends else card.at + STEPS_AROUND
    return first, min(last, extent[1])
