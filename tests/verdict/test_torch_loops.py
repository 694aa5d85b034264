"""The loops that people write in PyTorch, each against what it computes itself."""

import random
import subprocess
import sys

import pytest
import torch
from pytest import approx
from torch import func, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from smdebug_lite import watch
from smdebug_lite.cli import main
from smdebug_lite.rules import check
from smdebug_lite.trials import create_trial
from tests.verdict.findings import issues, names


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))


def error(model, x):
    return (model(x) - x[:, :1]).square().mean()


def norm(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()


def with_optimizer(model, scaler=None, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, **options)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(loss := error(model, x)).backward()
        size = norm(p.grad for p in model.parameters()) / scaler.get_scale()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        return loss.item(), size

    return step


def by_hand(model):
    def step(x):
        model.zero_grad()
        (loss := error(model, x)).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.05)
        return loss.item(), norm(p.grad for p in model.parameters())

    return step


def by_torch_func(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def of_row(weights, row):
        return error(lambda x: func.functional_call(model, weights, x), row[None])

    def step(x):
        weights = {name: p.detach() for name, p in model.named_parameters()}
        gradients, losses = func.vmap(func.grad_and_value(of_row), (None, 0))(weights, x)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].mean(0)
        optimizer.step()
        return losses.mean().item(), norm(p.grad for p in model.parameters())

    return step


def within_backward(model):
    optimizers, seen = {p: torch.optim.SGD([p], 0.05) for p in model.parameters()}, []

    def update(parameter):
        seen.append(parameter.grad)
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def step(x):
        seen.clear()
        (loss := error(model, x)).backward()
        return loss.item(), norm(seen)

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return step


def with_closure(model):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def step(x):
        seen = []

        def closure():
            optimizer.zero_grad()
            (loss := error(model, x)).backward()
            seen.append((loss.item(), norm(p.grad for p in model.parameters())))
            return loss

        optimizer.step(closure)
        return seen[0]

    return step


LOOPS = {
    "optimizer": with_optimizer,
    "scaler": lambda model: with_optimizer(model, torch.amp.GradScaler("cpu")),
    "fused": lambda model: with_optimizer(model, torch.amp.GradScaler("cpu"), fused=True),
    "by hand": by_hand,
    "torch.func": by_torch_func,
    "within backward": within_backward,
    "closure": with_closure,
}
each_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@pytest.fixture(params=["at once", "late"])
def reads(request, monkeypatch):
    if request.param == "late":
        monkeypatch.setenv("SMDEBUG_LATE_READS", "1")


def train(loop, steps=24, spoil=lambda number, model, x: None):
    step, seen = loop(model := network()), []
    for number in range(steps):
        spoil(number, model, x := torch.randn(16, 6))
        seen.append(step(x))
    return seen


@each_loop
def test_steps_losses_and_norms_are_the_scripts_own(recorded, reads, loop):
    seen, trial = recorded(train, loop, overhead_budget=1)
    assert seen == train(loop)
    vitals, (losses, norms) = trial.vitals(), zip(*seen, strict=True)
    assert vitals.steps.tolist() == list(range(24))
    assert vitals["loss"] == approx(losses, rel=1e-5)
    measured = vitals["gradient_norm"] > 0
    assert measured.sum() > 12
    assert vitals["gradient_norm"][measured] == approx(torch.tensor(norms)[measured], rel=1e-4)
    assert (vitals["backward_seconds"] > 0).all() and names(trial) == []
    assert (trial.vitals("parameters")["update_ratio"][-2] > 0).all()


@each_loop
@pytest.mark.parametrize("seed", range(4))
def test_a_nan_at_any_step_and_place_is_a_finding(recorded, reads, loop, seed):
    chance = random.Random(f"{seed} {loop.__name__}")
    at, place = chance.choice([0, 11, chance.randrange(12)]), ["batch", "weight"][seed % 2]

    def spoil(number, model, x):
        if number == at:
            tensor = x if place == "batch" else chance.choice([*model.parameters()]).data
            tensor.view(-1)[chance.randrange(tensor.numel())] = torch.nan

    (finding,) = issues(recorded(train, loop, 12, spoil)[1])
    assert finding.rule == "NonFiniteOrigin"
    if place == "batch" and (at or loop is not by_hand):  # That is found by its first backward.
        assert (finding.step, finding.where) == (at, "input batch")


def test_a_subclass_of_the_scaler_is_unscaled_too(recorded):
    def script():
        model, scaler = network(), ShardedGradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0)
        scaler.scale(loss := error(model, torch.randn(8, 6))).backward()
        optimizer.step()
        return loss.item()

    loss, trial = recorded(script)
    assert trial.vitals()["loss"] == approx([loss])


def test_gradients_that_are_captured_under_a_fused_optimizer_are_unscaled(recorded):
    def spoil(number, model, x):
        x *= 8 if number == 30 else 1

    def script():
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        for number in range(31):
            spoil(number, model, x := torch.randn(64, 6))
            optimizer.zero_grad()
            scaler.scale(error(model, x)).backward()
            expected = model[2].bias.grad.item() / scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
        return expected

    expected, trial = recorded(script)
    (spike,) = (incident for incident in trial.incidents() if incident.kind == "spike")
    assert trial.tensor("capture/gradient/2.bias").value(spike.saved_at) == approx([expected])


class Overflowing(nn.Module):
    def forward(self, x):
        return x * (torch.inf if self.overflows else 1)


@pytest.mark.parametrize("with_norm", [False, True])
def test_a_skipped_overflow_is_a_finding_only_if_it_spoils_batch_statistics(recorded, with_norm):
    def script():
        layers = nn.Linear(6, 8), Overflowing(), nn.BatchNorm1d(8) if with_norm else nn.Identity()
        model = nn.Sequential(*layers, nn.Linear(8, 1))
        model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        model.register_buffer("best", torch.tensor(torch.inf))
        step = LOOPS["scaler"](model)
        for number in range(24):
            model[1].overflows = number == 9
            step(torch.randn(16, 6))

    found = [(f.rule, f.step, f.where) for f in issues(recorded(script)[1])]
    assert found == [("NonFiniteOrigin", 9, "2.running_mean")] * with_norm


class Root(nn.Module):
    gain = 1.0

    def forward(self, x):
        return (x * x * self.gain).sqrt()


def with_root(steps, at, loop=with_optimizer):
    torch.manual_seed(0)
    step = loop(model := nn.Sequential(nn.Linear(6, 8), Root(), nn.Linear(8, 1)))
    for number in range(steps):
        model[1].gain = float(number < at)
        step(torch.randn(16, 6))
    return model


def test_a_scaler_that_skips_for_ever_is_a_finding(recorded, reads):
    (finding,) = issues(recorded(with_root, 60, 10, LOOPS["scaler"])[1])
    assert (finding.rule, finding.where) == ("NonFiniteOrigin", "1")
    assert "skipped 30 updates in a row" in finding.message


def test_late_reads_place_a_backward_nan_on_a_step_with_no_norms(recorded, monkeypatch):
    monkeypatch.setenv("SMDEBUG_LATE_READS", "1")
    _, trial = recorded(with_root, 1105, 1101, overhead_budget=0)
    (incident,) = (each for each in trial.incidents() if each.kind == "non_finite")
    assert (incident.step, incident.where, incident.batch_saved) == (1101, "1", True)
    assert torch.tensor(trial.vitals()["gradient_norm"][1101]).isnan()


def test_late_reads_stop_before_the_update_if_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("SMDEBUG_LATE_READS", "1")
    model = nn.Sequential(nn.Linear(6, 8), Root(), nn.Linear(8, 1))
    model[1].gain = 0.0
    with pytest.raises(SystemExit), watch(model, tmp_path, stop_on="NonFiniteOrigin"):
        with_optimizer(model)(torch.randn(16, 6))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_message_calls_no_loss_finite_that_was_not_seen(recorded):
    def script():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        (model(torch.randn(4, 6)) * torch.nan).backward(torch.ones(4, 1))
        optimizer.step()

    (finding,) = issues(recorded(script)[1])
    assert "no loss was seen" in finding.message and "is finite" not in finding.message


def test_with_no_loss_there_is_no_all_clear(recorded, capsys):
    def script():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.randn(4, 6)).backward(torch.ones(4, 1))
            optimizer.step()

    recorded(script)
    assert main(["check", "run", "--ignore", "InputBound"]) == 2
    assert "no loss was seen" in " ".join(capsys.readouterr().out.split())


def test_updates_that_go_by_unseen_give_no_all_clear(tmp_path, warned):
    model = network()
    with watch(model, tmp_path), torch.no_grad():
        for _ in range(30):
            model[2].bias.add_(0.1)
    assert "Those updates are not checked" in warned[0]
    assert "not all of the training" in check(tmp_path)[0].message


LOOSE = """
import gc, weakref, torch
torch.manual_seed(0)
inner, outer = (torch.randn(6, n).mul(0.3).requires_grad_() for n in (6, 1))
optimizer = torch.optim.Adam([inner, outer], 0.01)
for step in range(40):
    x = torch.randn(16, 6)
    loss = ((x @ inner).tanh() @ outer - x[:, :1]).square().mean() * (1e39 if step == 39 else 1)
    inner.grad = outer.grad = None
    loss.backward()
    print(loss.item(), torch.cat([inner.grad.flatten(), outer.grad.flatten()]).norm().item())
    {update}
kept = weakref.ref(inner)
del inner, optimizer, loss
gc.collect()
assert kept() is None
"""


@pytest.mark.parametrize(
    "update", ["optimizer.step()", "inner.data -= inner.grad / 9; outer.data -= outer.grad / 9"]
)
def test_tensors_in_no_module_are_followed_and_not_kept_alive(tmp_path, update):
    (tmp_path / "job.py").write_text(LOOSE.format(update=update))
    command = [sys.executable, "-m", "smdebug_lite", "run", "--out", "run", "job.py"]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    losses, sizes = zip(
        *(map(float, line.split()) for line in job.stdout.splitlines()), strict=True
    )
    trial = create_trial(tmp_path / "run")
    vitals = trial.vitals()
    assert not trial.faults() and list(vitals.steps[:38]) == list(range(1, 39))
    assert vitals["loss"][:38] == approx(losses[1:39])
    assert vitals["gradient_norm"][:2] == approx(sizes[1:3], rel=1e-5)
    assert set(trial.vitals("parameters").layers) == {"inner", "outer"}
    assert [(f.rule, f.step) for f in issues(trial)] == [("NonFiniteOrigin", 39)]


def test_gradients_that_reach_no_model_are_warned_of_as_they_come(tmp_path, warned):
    from smdebug_lite.auto.automatic import watch_script

    weight, run = torch.ones(3, requires_grad=True), watch_script(tmp_path)
    for _ in range(60):
        weight.square().sum().backward()
    said = list(warned)
    run.close()
    assert len(said) == 1 and "Nothing is recorded" in said[0]


@pytest.mark.parametrize("how", ["no step", "another optimizer's weights"])
def test_updates_that_stop_midway_are_a_finding(recorded, how):
    def script():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for number in range(120):
            optimizer.zero_grad()
            error(model, torch.randn(16, 6)).backward()
            saved = {name: value.clone() for name, value in model.state_dict().items()}
            if number < 40 or how != "no step":
                optimizer.step()
            if number >= 40 and how != "no step":
                model.load_state_dict(saved)

    (finding,) = issues(recorded(script, overhead_budget=1)[1])
    assert finding.rule == "NotUpdated" and 40 <= finding.step <= 48


def test_a_large_sparse_embedding_is_not_called_unchanged(recorded):
    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(400_000, 16, sparse=True), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(40):
            optimizer.zero_grad()
            (model(torch.arange(1, 9)) - 50).square().mean().backward()
            optimizer.step()

    assert "NotUpdated" not in names(recorded(script, overhead_budget=1)[1])


def test_a_target_network_that_is_made_after_the_optimizer_excuses_a_rising_loss(recorded):
    def script():
        model = network()
        optimizer, target = torch.optim.Adam(model.parameters(), 1e-3), network()
        for number in range(200):
            x = torch.randn(32, 6)
            with torch.no_grad():
                wanted = target(x) + (1 + number / 20) * torch.randn(32, 1)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), wanted).backward()
            optimizer.step()

    _, trial = recorded(script)
    assert names(trial) == [] and not len(trial.vitals("evaluation"))


def test_units_are_not_called_dead_by_a_batch_of_one(recorded):
    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 1))
        nn.init.constant_(model[0].bias, -0.8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            (error(model, torch.ones(1, 6)) + error(model, torch.randn(64, 6))).backward()
            optimizer.step()

    assert "DeadUnits" not in names(recorded(script, overhead_budget=1)[1])


def test_steps_go_on_from_a_checkpoint_and_a_crash_is_a_finding(recorded):
    def script(first, last):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if first:
            optimizer.load_state_dict(torch.load("optimizer.pt"))
        for number in range(first, last):
            if number == 20:
                torch.save(optimizer.state_dict(), "optimizer.pt")
            optimizer.zero_grad()
            error(model, torch.randn(16, 6)).backward()
            optimizer.step()

    model = network()
    with pytest.raises(KeyError), watch(model, "crashed"):
        {}["a secret"]
    (crash,) = check("crashed")
    assert crash.rule == "Crash" and "KeyError" in crash.message and "secret" not in str(crash)
    assert crash.where.startswith("test_torch_loops.py:")
    recorded(script, 0, 30)
    recorded(script, 20, 40, resume=True)
    assert create_trial("run").vitals().steps.tolist() == list(range(40))
