"""A boosted model's features and hyperparameters, under the names of smdebug's XGBoost hook."""

from __future__ import annotations

from typing import Any

from smdebug_lite.detectors.source import Source
from smdebug_lite.exceptions import SMDebugError
from smdebug_lite.report.rows import Block, Column, Section, Table

_IMPORTANCE, _HYPERPARAMETER = "feature_importance/", "hyperparameters/"
_TOP = 20
# Other text may be a path or a key from the command line.
_SHOWN_AS_TEXT = ("booster", "eval_metric", "grow_policy", "objective", "tree_method")


def section(source: Source) -> Section | None:
    """None for a run of any other kind."""
    by_measure: dict[str, dict[str, float]] = {}
    for name, value in _last_values(source, _IMPORTANCE).items():
        measure, _, feature = name.partition("/")
        if isinstance(value, int | float):
            by_measure.setdefault(measure, {})[feature] = value
    blocks: list[Block] = []
    for measure, values in sorted(by_measure.items(), key=lambda item: item[0] != "weight")[:5]:
        whole, top = sum(values.values()) or 1, sorted(values, key=lambda name: -values[name])
        rows = [(name, values[name] / whole, values[name]) for name in top[:_TOP]]
        columns = [Column("Feature", "name"), Column("Share", "bar"), Column("Value", "number")]
        blocks.append(Table(f"Feature importance: {measure}", columns, rows, folded=bool(blocks)))
    settings = [
        (name, value.decode(errors="replace") if isinstance(value, bytes) else value)
        for name, value in _last_values(source, _HYPERPARAMETER).items()
        if isinstance(value, int | float) or name in _SHOWN_AS_TEXT
    ]
    if settings:
        columns = [Column("Name", "name"), Column("Value", "number")]
        blocks.append(Table("Hyperparameters", columns, settings))
    about = "As of the last saved round. The metrics are drawn above."
    return Section("boosting", "Boosted trees", about, blocks) if blocks else None


def _last_values(source: Source, prefix: str) -> dict[str, Any]:
    found = {}
    for name in source.names(f"^{prefix}"):
        tensor = source.trial.tensor(name)
        try:
            for step in tensor.steps()[-1:]:
                if (value := tensor.value(step)).size == 1:
                    found[name.removeprefix(prefix)] = value.item()
        except SMDebugError:  # Only its reductions were saved, or it is damaged.
            continue
    return found
