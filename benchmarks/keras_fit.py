"""What the Keras hook costs, beside bare `fit` and Keras' TensorBoard callback."""

from __future__ import annotations

import numpy as np

from benchmarks.harness import Remote, Settings, estimate, interleave, ratio, report

WORKLOADS = "benchmarks.keras_workloads"


def keras_idle(settings: Settings) -> None:
    """Steps that save nothing, against steps with an empty callback."""
    with Remote(WORKLOADS) as job:
        for width, steps in ((128, 12), (512, 4)):
            kinds = {name: name for name in ("bare", "empty", "idle", "tensorboard")}
            turns = {
                name: job.turn("steps", kind, settings.folder, width, steps)
                for name, kind in {**kinds, "control": "empty"}.items()
            }
            rows = interleave(turns, settings.rounds(200))
            step_ms = np.median(rows["empty"][:, 0]) / steps * 1e3
            cost = ratio(rows["idle"], rows["empty"])
            report(f"smdebug_lite, {step_ms:.2f} ms a step", cost.show(), cost.at_most(1.02))
            for name in ("control", "bare", "tensorboard"):
                report(f"  {name}", ratio(rows[name], rows["empty"]).show())


def keras_weights(settings: Settings) -> None:
    """What saving the weights adds to that step and the next two, against a plain copy."""
    for label, width, frozen_rows, one_core in (
        ("67 MB, mostly frozen", 128, 1 << 17, False),
        ("8.4 MB", 1024, 0, False),
        ("67 MB, one core", 128, 1 << 17, True),
    ):
        with Remote(WORKLOADS, one_core=one_core) as job:
            arguments = settings.folder, width, 3, frozen_rows
            turns = {
                "saving": job.turn("steps", "weights", *arguments),
                "not saving": job.turn("steps", "idle", *arguments),
                "control": job.turn("steps", "idle", *arguments),
                "reused buffers": job.turn("copy_weights", True, width, frozen_rows),
                "get_weights()": job.turn("copy_weights", False, width, frozen_rows),
            }
            rows = {k: v[:, 0] for k, v in interleave(turns, settings.rounds(30), 4).items()}
        stall, control = (estimate(rows[n] - rows["not saving"]) for n in ("saving", "control"))
        report(label, stall.show("ms", 1, 1e3), f"control {control.show('ms', 1, 1e3)}")
        for name in ("reused buffers", "get_weights()"):
            cost = estimate(rows["saving"] - rows["not saving"], rows[name], of=np.divide)
            against = f"  against {name}, {np.median(rows[name]) * 1e3:.1f} ms"
            report(against, cost.show(digits=2), "" if one_core else cost.at_most(2))


def keras_histograms(settings: Settings) -> None:
    """Time added by a histogram of each of 2.1 million weights, per epoch."""
    epochs = 3
    with Remote(WORKLOADS) as job:
        kinds = {"bare": "bare", "control": "bare", "ours": "ours", "tensorboard": "tensorboard"}
        turns = {
            n: job.turn("histograms", k, settings.folder, 1024, epochs) for n, k in kinds.items()
        }
        rows = interleave(turns, settings.rounds(15))
    added = {name: (rows[name] - rows["bare"])[:, 0] / epochs for name in list(kinds)[1:]}
    for name, seconds in added.items():
        report(name, estimate(seconds).show("ms", 1, 1e3))
    cost = estimate(added["ours"], added["tensorboard"], of=np.divide)
    report("ours against TensorBoard's", cost.show(digits=2), cost.at_most(1))


def keras_inside(settings: Settings) -> None:
    """Saving on every step, and loops of one's own that save nothing, against the bare step."""
    with Remote(WORKLOADS) as job:
        kinds = ("bare", "losses", "gradients", "layers")
        turns = {kind: job.turn("fit", kind, settings.folder, 512, 30) for kind in kinds}
        rows = interleave(turns, settings.rounds(15))
        report("fit", f"{np.median(rows['bare'][:, 0]) / 30 * 1e3:.2f} ms a step")
        for kind in kinds[1:]:
            added = estimate((rows[kind] - rows["bare"])[:, 0] / 30)
            report(f"  a step that saves {kind} adds", added.show("ms", 2, 1e3))
        for compiled, steps in ((False, 20), (True, 200)):
            turns = {str(h): job.turn("tape", h, compiled, settings.folder, steps) for h in (0, 1)}
            rows = interleave(turns, settings.rounds(20))
            added = estimate((rows["1"] - rows["0"])[:, 0] / steps)
            step_ms = np.median(rows["0"][:, 0]) / steps * 1e3
            label = f"{'tf.function' if compiled else 'eager'} tape, {step_ms:.2f} ms a step, adds"
            report(label, added.show("us", 0, 1e6))


BENCHMARKS = [keras_idle, keras_weights, keras_histograms, keras_inside]
