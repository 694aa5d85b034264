"""SageMaker Debugger's built-in rules. docs/rules.md says how each open point is decided."""

from smdebug_lite.rules.builtin import (
    activations,
    boosting,
    changes,
    data,
    initialization,
    labels,
    losses,
    progress,
    system,
    timeline,
    values,
)
from smdebug_lite.rules.detector import Detector

TENSOR_RULES: tuple[type[Detector], ...] = (
    values.VanishingGradient,
    values.ExplodingTensor,
    activations.DeadRelu,
    activations.SaturatedActivation,
    changes.WeightUpdateRatio,
    initialization.PoorWeightInitialization,
    data.CheckInputImages,
    data.NLPSequenceRatio,
    values.AllZero,
    changes.UnchangedTensor,
    values.TensorVariance,
    losses.LossNotDecreasing,
    losses.Overfit,
    losses.Overtraining,
    labels.ClassImbalance,
    changes.SimilarAcrossRuns,
    progress.StalledTrainingRule,
    labels.Confusion,
    boosting.FeatureImportanceOverweight,
    boosting.TreeDepth,
    boosting.CreateXgboostReport,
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
