"""SageMaker Debugger's built-in rules. Each docstring says how it decides what AWS left open."""

from collections.abc import Mapping
from typing import Any

from smdebug_lite.core.values import closest
from smdebug_lite.detectors.builtin import (
    activations,
    boosting,
    changes,
    data,
    losses,
    progress,
    system,
    timeline,
    values,
)
from smdebug_lite.detectors.detector import Detector
from smdebug_lite.exceptions import SMDebugValueError

TENSOR_RULES: tuple[type[Detector], ...] = (
    values.VanishingGradient,
    values.ExplodingTensor,
    activations.DeadRelu,
    activations.SaturatedActivation,
    changes.WeightUpdateRatio,
    activations.PoorWeightInitialization,
    data.CheckInputImages,
    data.NLPSequenceRatio,
    values.AllZero,
    changes.UnchangedTensor,
    values.TensorVariance,
    losses.LossNotDecreasing,
    losses.Overfit,
    losses.Overtraining,
    data.ClassImbalance,
    changes.SimilarAcrossRuns,
    progress.StalledTrainingRule,
    data.Confusion,
    boosting.FeatureImportanceOverweight,
    boosting.TreeDepth,
)

PROFILER_RULES: tuple[type[Detector], ...] = (
    system.LowGPUUtilization,
    system.BatchSize,
    system.CPUBottleneck,
    system.IOBottleneck,
    system.GPUMemoryIncrease,
    system.LoadBalancing,
    system.OverallSystemUsage,
    timeline.StepOutlier,
    progress.MaxInitializationTime,
    timeline.OverallFrameworkMetrics,
    timeline.Dataloader,
)

# What `check` runs when no rule is named.
DEFAULT_RULES: tuple[type[Detector], ...] = (
    values.ExplodingTensor,
    values.VanishingGradient,
    activations.DeadRelu,
    activations.SaturatedActivation,
    changes.WeightUpdateRatio,
    losses.LossNotDecreasing,
    losses.Overfit,
    system.LowGPUUtilization,
    system.CPUBottleneck,
    system.IOBottleneck,
    system.LoadBalancing,
    timeline.StepOutlier,
)

# Names that stand for several rules, and take `<Rule>_<parameter>`.
PROFILER_REPORT, DEFAULT = "ProfilerReport", "Default"
SETS = {PROFILER_REPORT: PROFILER_RULES, DEFAULT: DEFAULT_RULES}


def members_of(
    name: str, parameters: Mapping[str, Any], part_of: str | None = None
) -> list[Detector]:
    """The rules of a set."""
    known = {
        f"{kind.__name__}_{key}": (kind, key) for kind in SETS[name] for key in kind.parameters()
    }
    by_folded = {key.lower(): target for key, target in known.items()}
    given: dict[type[Detector], dict[str, Any]] = {kind: {} for kind in SETS[name]}
    for key, value in parameters.items():
        if key.lower() not in by_folded:
            raise SMDebugValueError(
                f"{name} has no parameter {key!r:.80}.{closest(key, known)} It takes "
                "<Rule>_<parameter>, as in CPUBottleneck_threshold."
            )
        kind, own = by_folded[key.lower()]
        given[kind][own] = value
    members = [kind(own) for kind, own in given.items()]
    for member in members:
        member.part_of = part_of or name
    return members
