"""What to draw for a finding. A rule that is not known here is drawn by where it points."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smdebug_lite.core.vitals import ACTIVATIONS, PARAMETERS
from smdebug_lite.detectors.builtin.system import GPU
from smdebug_lite.detectors.diagnosis.check import in_words, medians
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.report import layers, timing
from smdebug_lite.report.curves import Curves
from smdebug_lite.report.reading import Reading
from smdebug_lite.report.rows import Block, Chart, Column, Curve, HeatMap, Table
from smdebug_lite.report.steps import PHASES

# The methods of `Evidence` that draw each rule's finding.
_DRAWINGS = {
    "Divergence": "loss rate_or_gradients",
    "NonFiniteOrigin": "loss gradient_norm",
    "LossSpike": "loss gradient_norm",
    "GradientsNotCleared": "gradient_norm loss",
    "ZeroLearningRate": "learning_rate loss",
    "DeadUnits": "dead loss",
    "SaturatedUnits": "saturated loss",
    "NoGradient": "gradients_by_layer",
    "GradientsVanish": "gradients_by_layer",
    "NotUpdated": "updates_by_layer",
    "LossNotMoving": "loss",
    "Overfitting": "loss",
    "LossNotDecreasing": "loss",
    "Overfit": "loss",
    "Overtraining": "loss",
    "GrowingMemory": "memory",
    "OutOfMemory": "memory",
    "InputBound": "phases workers",
    "Dataloader": "phases",
    "SlowSteps": "phases workers",
    "Stall": "step_time workers",
    "Straggler": "workers phases",
    "ReplicaDrift": "replicas",
    "WorkerDied": "workers step_time",
    "LoadBalancing": "gpus",
    "StepOutlier": "step_time",
    "MaxInitializationTime": "step_time",
}
_LAYERS_LISTED = 10


class Evidence:
    """Each drawing takes a finding, and gives None if the run lacks its data."""

    def __init__(self, reading: Reading, curves: Curves, maps: list[HeatMap]) -> None:
        self._reading, self._curves, self._maps = reading, curves, maps

    def of(self, finding: Finding) -> list[Block]:
        """At most two drawings."""
        names = _DRAWINGS.get(finding.rule) or self._by_place(finding)
        drawn = [block for name in names.split() if (block := self._draw(name, finding))]
        spare = (self._draw(name, finding) for name in ("loss", "step_time", "load"))
        return drawn[:2] or [block for block in spare if block][:1]

    def _by_place(self, finding: Finding) -> str:
        where = finding.where or ""
        if finding.worker in self._reading.timeline.nodes():
            return "load"
        if where in PHASES or any("seconds" in str(key) for key in finding.evidence):
            return "workers step_time" if len(self._reading.workers) > 1 else "phases"
        return "scalar tensor workers loss" if len(self._reading.workers) > 1 else "scalar tensor"

    def _draw(self, name: str, finding: Finding) -> Block | None:
        if own := getattr(self, f"_{name}", None):
            return own(finding)
        return getattr(self._curves, name)(finding.worker)

    def _rate_or_gradients(self, finding: Finding) -> Chart | None:
        """The learning rate if it jumped as the loss rose."""
        if own := self._reading.steps_of(finding.worker):
            row = int(np.searchsorted(own.steps, finding.step or 0))
            rates = own["learning_rate"][max(row - 20, 0) : row + 1]
            if len(rates) and rates[-1] > 2 * rates[0]:
                return self._curves.learning_rate(finding.worker)
        return self._curves.gradient_norm(finding.worker)

    def _load(self, finding: Finding) -> Chart | None:
        return self._curves.load(finding.worker, finding.where)

    def _gpus(self, finding: Finding) -> Chart | None:
        timeline, node, curves = self._reading.timeline, finding.worker or "", []
        for gpu in (finding.where, finding.evidence.get("other_gpu")):
            if node in timeline.nodes() and gpu in timeline.devices(node, GPU):
                times, use = timeline.readings(node, GPU, str(gpu))
                curves.append(
                    self._curves.measured(str(gpu), *self._reading.axis.of_times(times, use))
                )
        return Chart("GPU use", curves, "percent") if curves else None

    def _workers(self, finding: Finding) -> Table | None:
        table = timing.workers(self._reading)
        if table is None:
            return None
        rows = sorted(table.rows, key=lambda row: row[0] != finding.worker)[:_LAYERS_LISTED]
        return replace(table, rows=rows, note="").only((0, 1, 2, 4))

    def _scalar(self, finding: Finding) -> Chart | None:
        return self._curves.scalar(finding.where)

    def _tensor(self, finding: Finding) -> Chart | None:
        for heat in self._maps:
            if finding.where in heat.layers:
                row = heat.cells[heat.layers.index(finding.where or "")]
                curve = Curve(finding.where or "", heat.steps[row == row], row[row == row])
                spoiled = " (∞ stands for NaN too)" * bool(np.isinf(row).any())
                return Chart(heat.title + spoiled, [curve], heat.unit)
        return None

    def _dead(self, finding: Finding) -> Chart | None:
        return self._units(finding, "dead", "Dead units")

    def _saturated(self, finding: Finding) -> Chart | None:
        return self._units(finding, "saturated", "Values at a bound")

    def _units(self, finding: Finding, column: str, title: str) -> Chart | None:
        vitals = self._reading.vitals(ACTIVATIONS, finding.worker)
        if finding.where not in vitals.layers:
            return None
        steps, shares = layers.by_layer(vitals, column)
        own = shares[:, vitals.layers.index(finding.where or "")]
        return Chart(
            f"{title} in {in_words(finding.where or '')}",
            [self._curves.measured("share", steps, own)],
            "share",
        )

    def _replicas(self, finding: Finding) -> Chart | None:
        """The first parameter that the finding names, on its worker and on the first others."""
        name, curves = next(iter(finding.evidence.get("parameters", ())), None), []
        for worker in sorted(self._reading.workers, key=lambda own: own != finding.worker)[:3]:
            if name in (vitals := self._reading.vitals(PARAMETERS, worker)).layers:
                steps, norms = layers.by_layer(vitals, "weight_norm")
                own = norms[:, vitals.layers.index(name or "")]
                curves.append(self._curves.measured(worker, steps, own))
        return Chart(f"Norm of {name}", curves) if curves else None

    def _gradients_by_layer(self, finding: Finding) -> Table | None:
        return self._by_layer(finding, "gradient_norm", "Gradient norm")

    def _updates_by_layer(self, finding: Finding) -> Table | None:
        return self._by_layer(finding, "update_ratio", "Update size")

    def _by_layer(self, finding: Finding, column: str, title: str) -> Table | None:
        """The parameters that the finding names, among evenly spread others."""
        vitals = self._reading.vitals(PARAMETERS, finding.worker)
        if not len(vitals) or not vitals.layers:
            return None
        usual = np.nan_to_num(medians(vitals[column][len(vitals) // 2 :][-256:]), posinf=np.inf)
        named = finding.evidence.get("parameters") or ()
        blamed = [n for n, name in enumerate(vitals.layers) if name in named][:4]
        others = [n for n, name in enumerate(vitals.layers) if "bias" not in name] or [0]
        spread = np.linspace(0, len(others) - 1, _LAYERS_LISTED - len(blamed)).round()
        chosen = sorted({*blamed, *(others[int(place)] for place in spread)})
        top = max(usual[chosen].max(), 1e-30)
        rows = [(vitals.layers[n], float(usual[n] / top), float(usual[n])) for n in chosen]
        columns = [
            Column("Parameter", "name"),
            Column("Of the largest", "bar"),
            Column(title, "number"),
        ]
        return Table(f"{title} by parameter", columns, rows, "Medians, late in the run.")
