"""Gradients as the optimizer used them, each against a twin that trains without a hook."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from smdebug_lite.pytorch import create_trial, gradients, modes
from tests.pytorch.toys import Mlp, assert_saved, batch, sgd, state, states_without_hook, train


@pytest.fixture
def compare(hooked, finish):
    """Runs `loop(model, note)` with and without a hook. `note(step)` says what that step holds."""

    def run(model, loop, **options):
        twin, expected = copy.deepcopy(model), {}
        loop(twin, lambda step: expected.update({step: state(twin)}))
        hook = hooked(model, include_collections=["weights", "biases", "gradients"], **options)
        loop(model, lambda step: None)
        trial = finish(hook)
        assert expected
        for step, values in expected.items():
            assert trial.tensor_names(step=step) == sorted(values)
            assert_saved(trial, step, values)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert torch.equal(ours, theirs)
        return trial

    return run


def test_frozen_parameters_that_thaw(compare):
    def loop(model, note):
        model.first.requires_grad_(False)
        optimizer = sgd(model)
        train(model, optimizer, 2, note)
        model.first.requires_grad_(True)
        train(model, optimizer, 2, lambda k: note(k + 2))

    assert compare(Mlp(), loop).tensor("gradient/Mlp_first.weight").steps() == [2, 3]


def test_tied_weights_go_by_their_first_name(compare):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    trial = compare(model, lambda model, note: train(model, sgd(model), 2, note))
    assert not trial.has_tensor("Sequential_1.weight")


def test_accumulation_and_clipping(compare):
    def loop(model, note):
        optimizer = sgd(model)
        for update in range(2):
            for k in range(3):
                model(batch(3 * update + k)).sum().backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
            for k in range(3):
                note(3 * update + k)
            optimizer.step()
            optimizer.zero_grad()

    compare(Mlp(), loop)


def test_sparse_gradients_read_back_dense(compare):
    def loop(model, note):
        optimizer = sgd(model)
        model(torch.tensor([1, 4, 1])).sum().backward()
        assert model.weight.grad.is_sparse
        note(0)
        optimizer.step()

    compare(nn.Embedding(6, 3, sparse=True), loop)


def test_a_loop_without_an_optimizer(compare):
    def loop(model, note):
        for k in range(3):
            model(batch(k)).sum().backward()
            note(k)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None

    compare(Mlp(), loop)


def test_an_optimizer_that_takes_a_closure(compare):
    def loop(model, note):
        optimizer, calls = torch.optim.LBFGS(model.parameters(), max_iter=3), []

        def closure():
            optimizer.zero_grad()
            loss = model(batch(0)).square().sum()
            loss.backward()
            note(len(calls))
            calls.append(None)
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)

    assert len(compare(Mlp(), loop).steps()) > 2


def test_idle_and_nested_optimizer_steps_begin_no_step(compare, warned):
    class Subclassed(torch.optim.SGD):
        def step(self):
            super().step()

    def loop(model, note):
        sgd(model).step()
        train(model, Subclassed(model.parameters(), lr=0.1), 3, note)

    assert compare(Mlp(), loop).steps() == [0, 1, 2]
    assert warned == []


@pytest.mark.parametrize("clear_first", [False, True])
def test_an_update_that_the_script_skips_keeps_its_own_gradients(compare, clear_first):
    def loop(model, note):
        optimizer = sgd(model)
        for k, factor in enumerate([1.0, float("nan"), 1.0]):
            if clear_first:
                optimizer.zero_grad()
            loss = model(batch(k)).sum() * factor
            optimizer.zero_grad()
            loss.backward()
            note(k)
            if loss.isfinite():
                optimizer.step()

    trial = compare(Mlp(), loop)
    assert [trial.marks(k) for k in range(3)] == [[], ["gradients_not_applied"], []]


def test_clipping_in_the_optimizers_own_hook(compare):
    def loop(model, note):
        optimizer, steps = sgd(model), iter(range(2))

        def clip(*args):
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            note(next(steps))

        optimizer.register_step_pre_hook(clip)
        train(model, optimizer, 2)

    compare(Mlp(), loop)


def test_parameters_that_thaw_within_a_step_and_a_gradient_penalty(compare):
    def loop(model, note):
        optimizer = sgd(model.last)
        model.last.requires_grad_(False)
        model.register_forward_pre_hook(lambda *_: model.last.requires_grad_(True) and None)
        x = batch(0).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        note(0)
        optimizer.step()

    compare(Mlp(), loop)


def test_a_model_inside_a_reentrant_checkpoint(compare):
    def loop(model, note):
        def call(x):
            return checkpoint(model, x.requires_grad_(), use_reentrant=True)

        train(call, sgd(model), 2, note)

    compare(Mlp(), loop)


def test_an_optimizer_made_after_the_first_step(compare):
    def loop(model, note):
        model(batch(0)).sum().backward()
        optimizer = sgd(model)
        optimizer.step()

        def clip(k):
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            note(k + 1)

        train(model, optimizer, 2, clip)

    compare(Mlp(), loop)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_gives_unscaled_gradients_and_marks_overflow(
    hooked, finish, fused, unscale_first
):
    model, scaler_step = Mlp(), torch.amp.GradScaler.step
    hook = hooked(model, include_collections=["gradients"])
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu", init_scale=1024.0)
    expected = []
    for k, factor in enumerate([1.0, 1e38, 1.0]):
        twin = copy.deepcopy(model)
        twin.zero_grad()
        twin(batch(k)).sum().backward()
        expected.append({n: v for n, v in state(twin).items() if n.startswith("gradient")})
        optimizer.zero_grad()
        scaler.scale(model(batch(k)).sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    trial = finish(hook)
    assert [trial.marks(k) for k in range(3)] == [[], ["gradient_overflow"], []]
    assert_saved(trial, 0, expected[0])
    assert_saved(trial, 2, expected[2])
    assert not np.isfinite(trial.tensor("gradient/Mlp_last.bias").value(1)).any()
    assert torch.amp.GradScaler.step is scaler_step


def test_two_models_with_two_optimizers(hooked, finish):
    def loop(maker, critic, note):
        for_maker, for_critic = sgd(maker), sgd(critic)
        for k in range(2):
            fake = maker(batch(k)).repeat(1, 2)
            for_critic.zero_grad()
            critic(fake.detach()).sum().backward()
            note(3 * k, state(critic, "Mlp_1"))
            for_critic.step()
            for_maker.zero_grad()
            critic(fake).square().sum().backward()  # Also fills the critic's gradients, in vain.
            note(3 * k, state(maker))
            for_maker.step()

    models, expected = (Mlp(), Mlp()), {0: {}, 3: {}}
    loop(*copy.deepcopy(models), lambda step, values: expected[step].update(values))
    hook = hooked(*models, every=3)
    loop(*models, lambda step, values: None)
    trial = finish(hook)
    assert trial.steps() == [0, 3]
    for step, values in expected.items():
        assert len(values) == 16
        assert_saved(trial, step, values)


def test_modules_of_a_second_model_get_names_of_their_own(hooked, finish):
    one, two = Mlp(), Mlp()
    hook = hooked(one, two, one)
    outputs = one(batch(0)), two(batch(0))
    trial = finish(hook)
    assert_saved(trial, 0, {"last_output_0": outputs[0]})
    assert_saved(trial, 1, {"Mlp_1.last_output_0": outputs[1], "Mlp_1_output_0": outputs[1]})


def test_evaluation_saves_no_gradients(hooked, finish):
    model = Mlp()
    hook, optimizer = hooked(model), sgd(model)
    with torch.no_grad():
        model(batch(0))
    hook.set_mode(modes.EVAL)
    model(batch(0))
    hook.set_mode(modes.TRAIN)
    train(model, optimizer, 1)
    trial = finish(hook)
    assert trial.steps() == [0, 1, 2]
    assert trial.tensor("gradient/Mlp_last.bias").steps() == [2]


def test_gradients_that_no_update_used_are_marked_and_stale_ones_left_out(hooked, finish):
    model = Mlp()
    expected = states_without_hook(copy.deepcopy(model), 2)[1]
    hook, optimizer = hooked(model), sgd(model)
    train(model, optimizer, 1)
    optimizer.zero_grad()
    model(batch(1)).square().mean().backward()
    model(batch(2))
    trial = finish(hook)
    assert [trial.marks(k) for k in range(3)] == [[], ["gradients_not_applied"], []]
    assert_saved(trial, 1, expected)
    assert trial.tensor_names(step=2, regex="gradient") == []


def test_an_idle_optimizer_or_model_does_not_hold_steps_back_for_ever(hooked, monkeypatch):
    monkeypatch.setattr(gradients, "MAX_WAIT_UPDATES", 3)
    model, resting, teacher = Mlp(), Mlp(), Mlp()
    never_stepped = sgd(resting)
    hook = hooked(model, resting, teacher, every=100)
    train(model, sgd(model), 3)
    hook.flush()
    trial = create_trial(hook.out_dir)
    assert trial.steps() == [0] and not never_stepped.state
    assert len(trial.tensor_names(regex="gradient")) == 4


def test_a_step_gives_up_on_an_update_that_never_comes(hooked):
    model = Mlp()
    optimizer = sgd(model)
    hook = hooked(model, every=10_000)
    for _ in range(gradients.MAX_WAIT_STEPS + 2):
        model(batch(0))
    hook.flush()
    assert create_trial(hook.out_dir).steps() == [0] and not optimizer.state
