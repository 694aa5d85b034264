"""Real PyTorch jobs, each with one planted difference."""

import itertools

import numpy as np
import pytest

import smdebug_lite
from smdebug_lite import ReductionConfig, SaveConfig, modes
from smdebug_lite.diff import diff
from smdebug_lite.diff.sides import Side
from smdebug_lite.trials import create_trial
from tests.diff.written import run_command, where

torch = pytest.importorskip("torch")
nn = torch.nn
smd = pytest.importorskip("smdebug_lite.pytorch")

pytestmark = pytest.mark.xdist_group("diff_pytorch")

REDUCED = ReductionConfig(reductions=["mean", "std", "sum"], abs_reductions=["max"], norms=["l2"])


class Net(nn.Module):
    """Its head is made first, so the model's order is not that of execution."""

    def __init__(self, act=None, between=None, width=8):
        super().__init__()
        self.head = nn.Linear(width, 3)
        self.fc = nn.Linear(4, width)
        self.block = nn.Sequential(nn.BatchNorm1d(width), act or nn.Tanh(), nn.Linear(width, width))
        self.between = between or (lambda x: x)

    def forward(self, x):
        return self.head(self.between(self.block(self.fc(x))))


class Better_Net(Net):
    pass


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.fc, self.body = Net().children()

    def forward(self, x):
        return self.out(self.body(self.fc(x)))


class ByHand(nn.Linear):
    """The same sums, in another order."""

    def forward(self, x):
        return (x.flip(1)[:, None, :] * self.weight.flip(1)).sum(2) + self.bias


def reordered():
    model = Net()
    model.fc.__class__ = model.head.__class__ = ByHand
    return model


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("torch"), itertools.count()

    def train(make=Net, seed=0, loss=None, batch=None, after_backward=None, steps=4, **options):
        torch.manual_seed(seed)
        model, criterion, path = make(), loss or nn.CrossEntropyLoss(), folder / str(next(numbers))
        kind = options.pop("optimizer", torch.optim.SGD)
        optimizer = kind(model.parameters(), **{"lr": 0.1, **options.pop("sgd", {})})
        data, prepare = torch.Generator().manual_seed(1), options.pop("prepare", None)
        if watched := options.pop("watch", False):
            hook = smdebug_lite.watch(model, path, **options)
        else:
            usual = {"save_all": True, "save_config": SaveConfig(save_interval=1)}
            hook = smd.Hook(path, **usual | options)
            hook.register_module(model)
            hook.register_loss(criterion)
        if prepare:
            prepare(hook)
        for step in range(steps):
            x, y = torch.randn(6, 4, generator=data), torch.randint(3, (6,), generator=data)
            if batch:
                batch(step, x, y)
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            if after_backward:
                after_backward(model)
            optimizer.step()
        if watched:
            model.eval()
            with torch.no_grad():
                for _ in range(2):
                    criterion(model(torch.randn(6, 4, generator=data)), y)
        hook.close()
        return path

    return train


@pytest.fixture(scope="module")
def base(train):
    return train()


@pytest.fixture(scope="module")
def watched(train):
    return train(watch=True, steps=12)


def spoil_input(step, x, y):
    x[3, 1] += step == 2


def spoil_label(step, x, y):
    y[0] = (y[0] + (step == 1)) % 3


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def leaky():
    return Net(act=nn.Softsign())


PLANTED = {
    "seed": ({"seed": 1}, 0, "Net_fc.weight", None, "initial weights"),
    "input": ({"batch": spoil_input}, 2, "Net_input_0", "Net_head.bias", "Different data"),
    "label": (
        {"batch": spoil_label},
        1,
        "CrossEntropyLoss_input_1",
        "CrossEntropyLoss_input_0",
        "labels",
    ),
    "layer": ({"make": leaky}, 0, "block.1_output_0", "block.1_input_0", "block.1 makes another"),
    "function": (
        {"make": lambda: Net(between=torch.relu)},
        0,
        "head_input_0",
        "block_output_0",
        "between block_output_0 and here",
    ),
    "loss": (
        {"loss": nn.CrossEntropyLoss(reduction="sum")},
        0,
        "CrossEntropyLoss_output_0",
        "CrossEntropyLoss_input_1",
        "the loss function differs:",
    ),
    "backward": (
        {"make": lambda: Net(between=lambda x: 0.5 * x + 0.5 * x.detach())},
        0,
        "gradient/Net_block.2.bias",
        "gradient/Net_head.weight",
        "backward pass differs",
    ),
    "detached": (
        {"make": lambda: Net(between=torch.Tensor.detach)},
        1,
        "Net_fc.weight",
        "gradient/Net_head.weight",
        "no gradient in B",
    ),
    "momentum": (
        {"sgd": {"momentum": 0.9}},
        2,
        "Net_fc.weight",
        "gradient/Net_fc.weight",
        "the optimizer differs",
    ),
    "width": ({"make": lambda: Net(width=16)}, 0, "Net_fc.weight", None, "built differently"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_difference_is_placed_and_explained(train, base, fault):
    change, step, name, agreed, meaning = PLANTED[fault]
    found = diff(base, train(**change))
    assert not found.alike
    assert where(found) == (step, name)
    assert (found.last_agreed and found.last_agreed.name) == agreed
    assert meaning in found.meaning


def test_the_order_is_the_one_in_which_torch_works(base):
    model, seen = Net(), []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: seen.append(name.rpartition(".")[0]))
    model(torch.ones(2, 4)).sum().backward()
    side = Side("A", base, [])
    names = [name for name, _ in side.in_order(side.source.parts(0)["worker_0"])]
    gradients = [n.removeprefix("gradient/Net_").rpartition(".")[0] for n in names if "/" in n]
    assert gradients == seen


def test_the_size_and_place_of_a_difference(train, base):
    gap = diff(base, train(batch=spoil_input)).first.gap
    assert (gap.count, gap.size, gap.index) == (1, 24, (3, 1))
    assert gap.b - gap.a == pytest.approx(1) == gap.largest


def test_clipping_shows_as_a_factor(train, base):
    found, trial = diff(base, train(after_backward=clip)), create_trial(base)
    gradients = (trial.tensor(name).value(0) for name in trial.tensor_names(regex="^gradient"))
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
    assert where(found) == (0, "gradient/Net_head.bias")
    assert found.first.gap.factor == pytest.approx(0.01 / norm, rel=1e-4)


def test_sums_in_another_order_are_alike_but_not_equal(train, base):
    other = train(reordered)
    found = diff(base, other)
    assert found.alike
    assert found.first_inexact.name == "fc_output_0"
    assert where(diff(base, other, rtol=0)) == (0, "fc_output_0")
    assert "rounding" in diff(base, other, rtol=2e-7).meaning
    assert diff(train(reduction_config=REDUCED), train(reordered, reduction_config=REDUCED)).alike


@pytest.mark.parametrize("watch", [False, True])
def test_adam_is_not_blamed_for_magnifying_rounding_errors(train, watch):
    """The bias before the batch norm has no effect, so its gradient is noise."""
    options = {"optimizer": torch.optim.Adam, "watch": watch}
    found = diff(train(**options), train(reordered, **options))
    assert found.first.place.name.endswith("fc.bias")
    assert "was a rounding error" in found.meaning
    other = train(reordered, sgd={"weight_decay": 0.5}, watch=watch)
    assert "the optimizer differs" in diff(train(watch=watch), other).meaning


def test_the_root_class_is_lined_up(train, base):
    found = diff(base, train(Better_Net))
    assert found.alike
    assert (found.lined_up, found.only_in_a, found.only_in_b) == ({"Net": "Better_Net"}, [], [])
    assert found.values_compared == diff(base, base).values_compared


def test_the_suggested_renames_pair_everything(train, base, capsys):
    other = train(Renamed)
    found = diff(base, other)
    assert not found.alike and not found.differences
    assert "Net_head.weight" in found.unmatched_parameters
    assert found.suggested_renames == {"block": "body", "head": "out"}
    status, text = run_command(capsys, base, other)
    options = text.partition("Try: ")[2].splitlines()[0].split()
    assert (status, run_command(capsys, base, other, *options)[0]) == (1, 0)
    renamed = diff(base, other, rename=found.suggested_renames)
    assert renamed.values_compared == diff(base, base).values_compared


def test_saving_fewer_tensors_is_no_difference(train, base):
    found = diff(base, train(save_all=False, include_regex="fc"))
    assert found.alike
    assert "Net_head.weight" in found.only_in_a


def test_all_shapes_that_differ_are_listed(train, base):
    shapes = {name: (a, b) for name, a, b in diff(base, train(lambda: Net(width=16))).shapes}
    assert shapes["Net_head.weight"] == ((3, 8), (3, 16))
    assert "Net_head.bias" not in shapes


def test_raw_against_reduced(train, base):
    same = diff(base, train(reduction_config=REDUCED))
    assert same.alike and same.first_inexact is None
    assert any(setting.name.startswith("form of") for setting in same.settings)
    changed = train(leaky, reduction_config=REDUCED)
    for runs in ((base, changed), (changed, base), (train(reduction_config=REDUCED), changed)):
        found = diff(*runs)
        assert where(found) == (0, "block.1_output_0")
        assert found.first.place.figure in ("mean", "std")


def test_a_cause_between_saved_steps_is_not_guessed(train, base):
    found = diff(base, train(batch=spoil_input, save_config=SaveConfig(save_interval=3)))
    assert where(found) == (3, "Net_fc.weight")
    assert "start_step=0, end_step=4" in found.meaning
    assert ("save_interval=1", "save_interval=3") in [setting[1:] for setting in found.settings]


def test_one_run_sets_modes(train, base):
    found = diff(base, train(batch=spoil_input, prepare=lambda hook: hook.set_mode(modes.TRAIN)))
    assert (found.first.place.when, found.first.place.name) == ("TRAIN step 2", "Net_input_0")


def test_bfloat16_has_a_tolerance_of_its_own(train, base):
    class Mixed(Net):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    found = diff(base, train(Mixed), all=True)
    assert found.first_inexact.name == "fc_output_0"
    assert (0, "fc_output_0") not in [(d.place.step, d.place.name) for d in found.differences]


def test_all_lists_each_tensor_once(train, base):
    found = diff(base, train(batch=spoil_input), all=True)
    by_name = {d.place.name: d for d in found.differences}
    assert len(by_name) == len(found.differences)
    assert where(found) == (2, "Net_input_0") and found.last_agreed.name == "Net_head.bias"
    counts = {n: (d.place.step, d.steps_differing, d.steps_compared) for n, d in by_name.items()}
    assert (counts["Net_input_0"], counts["Net_output_0"]) == ((2, 1, 4), (2, 2, 4))
    assert counts["Net_fc.weight"] == (3, 1, 4)
    assert "CrossEntropyLoss_input_1" not in counts


def test_watched_runs_are_alike_whatever_was_sampled(train, watched):
    found = diff(watched, train(reordered, watch=True, steps=9, overhead_budget=0.5))
    assert found.alike and found.steps_compared == 9
    assert {"weights", "forward", "loss", "backward"} <= found.values_compared.keys()
    assert {"step", "forward", "backward"} <= {phase.name for phase in found.seconds}


@pytest.mark.parametrize(
    ("change", "name", "figure", "meaning"),
    [
        ({"seed": 1}, "fc.weight", "weight_norm", "initial weights"),
        ({"make": leaky}, "block.1", "mean", "This layer differs"),
        (PLANTED["detached"][0], "block.2.bias", "gradient_norm", "no gradient in B"),
        ({"sgd": {"lr": 0.2}}, "learning_rate", None, "learning rates"),
        ({"sgd": {"weight_decay": 0.1}}, "fc.weight", "update_ratio", "optimizer differs"),
    ],
)
def test_vitals_place_a_difference(train, watched, change, name, figure, meaning):
    found = diff(watched, train(watch=True, **change))
    assert (*where(found), found.first.place.figure) == (0, name, figure)
    assert meaning in found.meaning


def test_smdebugs_own_runs(smdebug_run):
    raw, reduced = smdebug_run("pytorch_save_all"), smdebug_run("pytorch_reductions")
    found = diff(raw, reduced, all=True)
    assert found.alike and found.values_compared["backward"] == 12
    side = Side("A", raw, [])
    names = [name for name, _ in side.in_order(side.source.parts(0)["worker_0"])]
    expected = [
        "Net_conv.weight",
        "Net_input_0",
        "conv_output_0",
        "head_input_0",
        "head.0_input_0",
        "head_output_0",
        "CrossEntropyLoss_input_1",
        "CrossEntropyLoss_output_0",
        "gradient/Net_head.2.weight",
        "gradient/Net_conv.weight",
    ]
    assert [name for name in names if name in expected] == expected


def test_time_per_phase_comes_from_the_timeline_without_vitals(smdebug_run):
    run = smdebug_run("pytorch_profiler")
    seconds = {phase: a for phase, a, _ in diff(run, run).seconds}
    assert 0 < seconds["forward"] < seconds["step"]
