"""Saving from a GPU; or, where there is none, from the stand-in."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from smdebug_lite.pytorch import ReductionConfig
from tests.pytorch.toys import Mlp, assert_saved, batch, sgd, states_without_hook, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("buffer_bytes", [1 << 20, 1 << 28])
def test_values_equal_those_of_a_run_without_the_hook(gpu, hooked, finish, buffer_bytes):
    model = Mlp(width=100_000).to(gpu)
    expected = states_without_hook(copy.deepcopy(model), 4, gpu)
    hook = hooked(model, max_buffer_bytes=buffer_bytes)
    train(model, sgd(model), 4, device=gpu)
    trial = finish(hook)
    for step, values in enumerate(expected):
        assert_saved(trial, step, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_reductions_on_the_device(gpu, hooked, finish, dtype):
    model, values = nn.Identity(), (torch.randn(5_000_000) + 3).to(dtype)
    config = ReductionConfig(["mean", "std", "min"], ["max"], ["l2"])
    hook = hooked(model, include_regex="output", reduction_config=config)
    model(values.to(gpu))
    exact = values.double().numpy()
    assert finish(hook).tensor("Identity_output_0").reduction_values(0) == pytest.approx(
        {
            ("mean", False): exact.mean(),
            ("std", False): exact.std(),
            ("min", False): exact.min(),
            ("max", True): abs(exact).max(),
            ("l2", False): np.linalg.norm(exact),
        },
        rel=1e-6,
    )


@needs_gpu
@pytest.mark.parametrize("reductions", [None, ReductionConfig(["mean"])])
def test_the_training_thread_never_waits_for_the_gpu(hooked, finish, reductions):
    model, x = Mlp().cuda(), batch(0, "cuda")
    hook, optimizer = hooked(model, every=3, reduction_config=reductions), sgd(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            hook.save_scalar("loss", loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trial = finish(hook)
    assert trial.steps() == [0, 3]
    assert trial.tensor("scalar/loss").value(4) == loss.item()


@needs_gpu
def test_a_value_made_late_on_a_side_stream_is_waited_for(hooked, finish):
    model = nn.Identity()
    hook = hooked(model, include_regex="output")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        values = torch.full((1000,), 7.0, device="cuda")
        model(values)
        values.zero_()
    assert (finish(hook).tensor("Identity_output_0").value(0) == 7).all()
