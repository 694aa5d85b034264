import numpy as np
import pytest
import torch

from smdebug_lite import SaveConfig
from smdebug_lite.pytorch import Hook
from smdebug_lite.trials import create_trial
from tests.rules.jobs import data, fired, lacked, one, passed, train

LOSS = "CrossEntropyLoss_output_0"


def scalars(run, **series):
    with Hook(run) as hook:
        for values in zip(*series.values(), strict=True):
            hook.mark_step()
            for name, value in zip(series, values, strict=True):
                if value is not None:
                    hook.save_scalar(name, value)
    return run


def test_a_loss_that_stops_falling(run):
    def freeze(model, optimizer):
        optimizer.param_groups[0]["lr"] = 0

    train(
        run,
        40,
        freeze,
        at=10,
        save_all=False,
        save_config=SaveConfig(save_interval=3, start_step=9),
    )
    # Saved every 3 steps, 21 is held against 9, and the next check is at 33.
    evidence = fired(run, "LossNotDecreasing", 33, LOSS)
    assert (evidence["since_step"], evidence["fall_percent"]) == (21, 0)


@pytest.mark.parametrize(
    ("losses", "step"),
    [
        ([10, 9, 8, 7], None),
        ([10, 9, 8.999], 2),  # Flat.
        ([10, 9, 9.3, 8], None),  # A small rise is forgiven,
        ([10, 9, 9.3, 9.2], 3),  # but then the earlier value must be beaten.
        ([10, 9, 9.6], 2),
        ([-1, -2, -3], None),
        ([1, 0, -1], None),
        ([1, 0, 0], 2),
        ([3, 2, float("nan")], 2),
    ],
)
def test_what_counts_as_not_decreasing(run, losses, step):
    finding = one(scalars(run, loss=losses), "LossNotDecreasing:num_steps=1")
    assert (finding.step, finding.status) == (step, "IssuesFound" if step else "NoIssuesFound")


def test_too_few_losses_name_the_interval(run):
    train(run, 20, save_config=SaveConfig())
    lacked(run, "LossNotDecreasing", "save_interval")
    lacked(run, "Overfit", "modes.EVAL")


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """Random labels can only be learnt by heart. Evaluation k ends at global step 7 k + 6."""
    noise = data(0)[0], torch.randint(2, (64,), generator=torch.Generator().manual_seed(1))
    folder = tmp_path_factory.mktemp("memorised") / "run"
    train(folder, 100, batch=lambda k: noise, validate=(5, [data(1), data(2)]), save_all=False)
    losses = np.array(list(create_trial(folder).tensor(LOSS).values().values()), float).reshape(
        -1, 7
    )
    return folder, losses[:, :5].mean(axis=1), losses[:, 5:].mean(axis=1)


def test_overfit(memorised):
    run, training, validation = memorised
    ratios = validation / training - 1
    first = int(np.argmax(ratios > 0.1))
    assert first > 0 and (ratios[first:] > 0.1).all()
    assert fired(run, "Overfit", 7 * first + 6, LOSS)["ratio"] == pytest.approx(ratios[first])
    fired(run, "Overfit:patience=3", 7 * (first + 2) + 6, LOSS)
    fired(run, "Overfit:start_step=130", 7 * 18 + 6, LOSS)


def test_overtraining(memorised):
    run, _, validation = memorised
    best = 0
    for number, loss in enumerate(validation):
        best = number if loss <= validation[best] - 0.01 else best
    evidence = fired(run, "Overtraining:patience_train=99", 7 * (best + 10) + 6, LOSS)
    assert (evidence["which"], evidence["best_step"]) == ("validation", 7 * best + 6)


def test_a_stuck_training_loss_is_overtraining_too(run):
    scalars(run, train_loss=[1.0] * 8, val_loss=np.linspace(2, 1, 8))
    assert fired(run, "Overtraining", 5, "scalar/val_loss")["which"] == "training"


@pytest.mark.parametrize(
    "names", [("loss", "val_loss"), ("train/loss", "eval/loss"), ("loss/train", "loss/valid")]
)
def test_losses_pair_up_by_name_without_modes(run, names):
    series = dict(zip(names, ([4, 3, 2, 1], [None, 3.6, None, 2.0]), strict=True))
    evidence = fired(scalars(run, other_loss=[9] * 4, **series), "Overfit", 3, f"scalar/{names[1]}")
    assert evidence["training_loss"] == 1.5


def test_smdebugs_keras_run_has_both_losses(smdebug_run):
    run = smdebug_run("keras_fit_plain")
    passed(run, "Overfit:ratio_threshold=10")
    passed(run, "LossNotDecreasing:num_steps=4,diff_percent=0,increase_threshold_percent=99")
