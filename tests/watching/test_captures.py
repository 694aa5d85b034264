import re
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.capture.flight import budget
from smdebug_lite.exceptions import TensorUnavailableForStep
from smdebug_lite.trials import create_trial
from tests.pytorch.toys import Mlp, batch, sgd, train


def spiking(model, steps, spikes, weights=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(steps):
        if weights is not None:
            weights.append(model.last.weight.detach().clone())
        optimizer.zero_grad()
        (model(batch(0)) - (100 if step in spikes else 1)).square().mean().backward()
        optimizer.step()


def spikes_of(trial):
    return [incident for incident in trial.incidents() if incident.kind == "spike"]


def test_a_spike_saves_the_batch_and_tensors_and_then_cools_down(watched, reads):
    model, weights = Mlp(), []
    trial = watched(lambda hook: spiking(model, 160, {30, 90, 150}, weights), model)
    first, second = spikes_of(trial)
    assert (first.step, second.step, first.batch_saved) == (30, 150, True)
    assert (trial.tensor("capture/batch/input_0").value(30) == batch(0).numpy()).all()
    assert (trial.tensor("capture/last.weight").value(30) == weights[30].numpy()).all()
    assert trial.tensor("capture/gradient/last.bias").value(30) == pytest.approx([-100] * 2, abs=1)


def test_without_save_data_only_statistics_of_the_batch_are_kept(watched, tmp_path):
    model = Mlp()
    trial = watched(lambda hook: spiking(model, 31, {30}), model, save_data=False)
    saved = trial.tensor("capture/batch/input_0")
    assert (saved.shape(30), saved.reduction_value(30, "max")) == ((5, 4), batch(0).max())
    with pytest.raises(TensorUnavailableForStep):
        saved.value(30)
    assert not spikes_of(trial)[0].batch_saved
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert not any(batch(0)[0].numpy().tobytes() in path.read_bytes() for path in files)


def test_a_capture_that_cannot_fit_is_skipped(watched):
    model = Mlp(width=1000)
    trial = watched(lambda hook: spiking(model, 31, {30}), model, max_capture_bytes=1000)
    (incident,) = spikes_of(trial)
    assert incident.saved == ["capture/batch/input_0"]
    assert incident.evidence["bytes_not_saved"] == 2 * sum(p.nbytes for p in model.parameters())


def test_a_slowdown_is_noted_and_starts_no_profiler(watched, tmp_path):
    def slow_from_40(step):
        assert not torch.autograd._profiler_enabled()
        time.sleep(0.3 * (40 <= step < 46))

    model = Mlp()
    trial = watched(lambda hook: train(model, sgd(model), 52, slow_from_40), model)
    (incident,) = [i for i in trial.incidents() if i.kind == "slowdown"]
    assert incident.step in range(38, 42) and incident.evidence["seconds"] >= 0.3
    assert not list((tmp_path / "run/framework").rglob("*trace.json.gz"))


def test_spikes_leave_room_for_a_nan(watched):
    model = Mlp()
    nbytes = batch(0).nbytes + 2 * sum(p.nbytes for p in model.parameters())

    def job(hook):
        spiking(model, 160, {30, 150})
        model(batch(0) * torch.nan).sum().backward()

    first, second, nan = watched(job, model, max_capture_bytes=2 * nbytes).incidents()
    assert (len(first.saved), second.saved) == (1 + 2 * len(list(model.parameters())), [])
    assert (nan.kind, nan.batch_saved) == ("non_finite", True)


def test_a_spike_with_a_sparse_gradient_is_captured_for_its_owner_alone(watched, tmp_path):
    model, rows = torch.nn.Embedding(50, 2, sparse=True), torch.tensor([3, 7])

    def job(hook):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(31):
            optimizer.zero_grad()
            (model(rows) - (100 if step == 30 else 5)).square().mean().backward()
            optimizer.step()

    trial = watched(job, model, include_collections=["weights"])
    assert (
        trial.tensor("capture/gradient/weight").value(30) == model.weight.grad.to_dense().numpy()
    ).all()
    assert trial.tensor("capture/batch/input_0").value(30).tolist() == [3, 7]
    ordinary, captured = sorted((tmp_path / "run/events").rglob("*.tfevents"))
    assert (ordinary.stat().st_mode & 0o44, captured.stat().st_mode & 0o777) == (0o44, 0o600)


def test_a_stalled_step_dumps_every_stack(watched, tmp_path):
    def stuck_here(step):
        deadline = time.monotonic() + 60
        while step == 4 and not create_trial(tmp_path / "run").incidents():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    model = Mlp()
    trial = watched(lambda hook: train(model, sgd(model), 6, stuck_here), model, stall_seconds=0.5)
    incident = trial.incidents()[0]
    assert (incident.kind, incident.step, incident.evidence["between_steps"]) == ("stall", 4, False)
    assert incident.where.endswith("in stuck_here")
    stacks = (tmp_path / "run" / incident.evidence["file"]).read_text()
    assert "stuck_here" in stacks and "Thread smdebug_lite writer" in stacks


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_running_out_of_memory_leaves_a_finding_even_if_caught(watched, phase, reads):
    def too_much(*args):
        torch.empty(1 << 55)

    model = Mlp()

    def job(hook):
        optimizer = sgd(model)
        train(model, optimizer, 3)
        act = model.act
        (act.register_forward_hook if phase == "forward" else act.register_full_backward_hook)(
            too_much
        )
        with pytest.raises(RuntimeError, match="allocate"):
            train(model, optimizer, 1)

    (incident,) = watched(job, model).incidents()
    assert (incident.kind, incident.step, incident.phase) == ("out_of_memory", 3, phase)
    assert incident.evidence["batch_shapes"] == [[5, 4]]
    assert list(incident.evidence["memory_bytes"]) == ["0", "1", "2"][: 2 if reads == "late" else 3]


@given(
    step_seconds=st.floats(1e-3, 10),
    costs=st.tuples(*[st.floats(1e-3, 0.5)] * 3),
    share=st.sampled_from([0.01, 0.1]),
)
def test_probes_settle_within_the_budget_at_powers_of_two(step_seconds, costs, share):
    plan, probes = budget.Budget(share), (budget.GRADIENTS, budget.PARAMETERS, budget.ACTIVATIONS)
    for _ in range(400):
        plan.steps_took(1, step_seconds)
    plan.charge(plan.seconds_for_incident())  # The allowance is used up.
    for probe, cost in 2 * list(zip(probes, costs, strict=True)):
        plan.spent(probe, cost * step_seconds)
    spacings = np.array([plan.spacing(probe) for probe in probes])
    assert not (spacings & (spacings - 1)).any()
    assert (costs / spacings).sum() <= share * 1.001
    assert spacings[0] == 1 or (costs / spacings).sum() >= share / 4


@given(
    step_seconds=st.floats(1e-4, 10),
    costs=st.tuples(*[st.floats(1e-5, 30)] * 3),
    steps=st.integers(1, 3000),
)
def test_no_probe_however_costly_overdraws_the_budget(step_seconds, costs, steps):
    plan, probes = budget.Budget(0.01), (budget.GRADIENTS, budget.PARAMETERS, budget.ACTIVATIONS)
    spent = 0
    for probe, cost in zip(probes, costs, strict=True):
        plan.expect(probe, cost)
    for step in range(steps):
        for probe, cost in zip(probes, costs, strict=True):
            if plan.due(probe, step):
                plan.spent(probe, cost)
                spent += cost
        plan.steps_took(1, step_seconds)
        assert spent <= 0.01 * (step + 1) * step_seconds + max(2, 3 * step_seconds)


def test_the_tables_of_layers_thin_out_as_they_fill_the_disk():
    plan, rows = budget.Budget(1), 0
    for step in range(1 << 14):
        plan.steps_took(1, 1.0)
        if plan.due(budget.PARAMETERS, step):
            plan.spent(budget.PARAMETERS, 1e-3)
            plan.spent(budget.ACTIVATIONS, 1e-3)
            plan.stored(budget.THINNING_BYTES // 64)
            rows += 1
    assert 64 * 7 < rows <= 64 * 9


def test_vitals_survive_a_flipped_byte(watched, tmp_path, warned):
    model = Mlp()

    def job(hook):
        for _ in range(3):
            train(model, sgd(model), 5)
            hook.flush()

    whole = watched(job, model).vitals()
    (segment,) = (tmp_path / "run/vitals").iterdir()
    data = bytearray(segment.read_bytes())
    data[data.index(whole["loss"][7].tobytes() + np.float32(1).tobytes())] ^= 1
    segment.write_bytes(data)
    steps = create_trial(tmp_path / "run").vitals().steps.tolist()
    assert 7 not in steps and {0, 14} <= set(steps)
    assert len(warned) == 1 and segment.name in warned[0]


def test_no_flipped_bit_costs_more_than_one_block_of_vitals(watched, tmp_path):
    model = Mlp()

    def job(hook):
        for _ in range(4):
            train(model, sgd(model), 2)
            hook.flush()

    whole = watched(job, model, overhead_budget=0).vitals().steps.tolist()
    (segment,) = (tmp_path / "run/vitals").iterdir()
    data = segment.read_bytes()
    heads = [found.start() - 12 for found in re.finditer(rb'\{"(table|layout)"', data)]
    for place in [head + offset for head in heads for offset in (0, 5, 9, 14)]:
        segment.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        assert len(create_trial(tmp_path / "run").vitals()) >= len(whole) - 2
