"""Every kind of tensor: raw, reduced, and as a histogram."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from smdebug_lite.pytorch import ReductionConfig
from smdebug_lite.torch_runtime import reductions
from tests.boards import read_board

OPS = ["min", "max", "mean", "std", "variance", "sum", "prod"]
EVERY_REDUCTION = ReductionConfig(OPS, OPS, ["l1", "l2"], ["l1", "l2"])
NO_PRODUCT = ReductionConfig(OPS[:-1], OPS[:-1], ["l1", "l2"])


def samples():
    torch.manual_seed(1)
    small, large = torch.randn(3, 5), torch.randn(700, 500)
    return {
        "bfloat16": small.bfloat16(),
        "large bfloat16": large.bfloat16(),
        "float16": (large * 1000).half(),
        "float64": small.double() * 1e100,
        "float8": small.to(torch.float8_e4m3fn),
        "int8": torch.tensor([-128, 0, 127], dtype=torch.int8),
        "int64": torch.tensor([2**62 + 1, -5]),
        "uint8": torch.arange(256, dtype=torch.uint8),
        "bool": small > 0,
        "zero dimensions": torch.tensor(2.5),
        "constant": torch.full((100_000,), 0.1),
        "zeros": torch.zeros(4),
        "transposed": large.T,
        "strided": large[::3, 1::2],
        "expanded": small[:1].expand(4, 5),
        "channels last": large.view(7, 10, 50, 100).to(memory_format=torch.channels_last),
        "far from zero": large + 1e4,
        "huge values": large * 1e37,
        "tiny values": large * 1e-30,
        "near one": 1 + small / 100,
        "all NaN": torch.full((4,), math.nan),
        "infinite": torch.tensor([1.0, math.inf, -2.0]),
        "sparse": (small * (small > 0)).to_sparse(),
        "compressed": (small * (small > 0)).to_sparse_csr(),
    }


def as_numpy(tensor):
    tensor = tensor.to_dense()
    narrow = tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn)
    return (tensor.float() if narrow else tensor).resolve_conj().resolve_neg().numpy()


def exactly(array, op, absolute):
    values = array.astype(np.longdouble).ravel()
    values = abs(values) if absolute or op in ("l1", "l2") else values
    with np.errstate(all="ignore"):
        if op == "l2":
            return float(np.sqrt(np.square(values).sum()))
        return float(getattr(np, {"variance": "var", "l1": "sum"}.get(op, op))(values))


def assert_reduced(found, array, operations):
    assert set(found) == set(operations)
    for op, absolute in operations:
        if op == "prod" and array.size > 1000:
            continue  # Its partial products leave every float's range.
        # A sum of mixed signs is exact relative to the values' size, and not to its own.
        slack = 1e-7 * exactly(array, op, True) if op in ("sum", "mean") else 0
        wanted = pytest.approx(
            exactly(array, op, absolute), 1e-5, slack if math.isfinite(slack) else 0, nan_ok=True
        )
        assert float(found[op, absolute]) == wanted, (op, absolute)


@pytest.fixture
def saved(hooked, finish):
    """Passes a tensor through a model, overwrites it, and returns what the run holds of it."""

    def save(tensor, **options):
        model = nn.Identity()
        hook = hooked(model, include_regex="output", **options)
        model(tensor)
        if (
            tensor.layout is torch.strided
            and tensor.dtype is torch.float32
            and 0 not in tensor.stride()
        ):
            tensor.zero_()
        return finish(hook).tensor("Identity_output_0")

    return save


@pytest.mark.parametrize("kind", samples())
def test_raw_value_and_histogram(saved, tmp_path, kind):
    expected = as_numpy(samples()[kind])
    value = saved(samples()[kind], export_tensorboard=True).value(0)
    np.testing.assert_array_equal(value, expected, strict=True)

    board, tag = read_board(tmp_path / "run/tensorboard/GLOBAL"), "default/Identity_output_0"
    finite = expected[np.isfinite(expected)].astype(float)
    if finite.size:
        (event,) = board.Histograms(tag)
        found = event.histogram_value
        assert (found.min, found.max, found.num) == (finite.min(), finite.max(), finite.size)
        assert sum(found.bucket) == finite.size
    if finite.size < expected.size:
        assert board.Scalars(f"not_finite/{tag}")[0].value == expected.size - finite.size


@pytest.mark.parametrize("kind", samples())
@pytest.mark.parametrize(
    "config", [EVERY_REDUCTION, NO_PRODUCT, ReductionConfig(["std"], ["max"], ["l2"])]
)
def test_reductions(saved, kind, config):
    found = saved(samples()[kind], reduction_config=config).reduction_values(0)
    assert_reduced(found, as_numpy(samples()[kind]), config.operations())


@pytest.mark.parametrize("kind", samples())
def test_the_gpus_way_of_reducing_on_cpu_tensors(kind, monkeypatch):
    tensor, operations = samples()[kind].to_dense(), tuple(NO_PRODUCT.operations())
    if not reductions.can_reduce(tensor, operations):
        tensor = tensor.float()
    monkeypatch.setattr(reductions, "_DEVICE_CHUNK", 30_001)
    table = reductions.partials_on_device(tensor, operations).numpy()
    values = reductions.combine_from_device(table, tensor.numel(), operations)
    assert_reduced(dict(zip(operations, values, strict=True)), as_numpy(tensor), operations)


@pytest.mark.parametrize("view", [lambda z: z, torch.conj, lambda z: z.conj().imag])
@pytest.mark.parametrize("size", [1, 2])
def test_complex_values(saved, view, size):
    z = torch.tensor([3 + 4j, -1j][:size])
    expected = as_numpy(view(z.clone()))
    config = ReductionConfig(["mean"], ["max"], save_raw_tensor=True)
    tensor = saved(view(z), reduction_config=config, export_tensorboard=True)
    np.testing.assert_array_equal(tensor.value(0), expected, strict=True)
    assert tensor.reduction_values(0) == {
        ("mean", False): expected.mean(),
        ("max", True): abs(expected).max(),
    }


@pytest.mark.parametrize("config", [None, EVERY_REDUCTION])
def test_an_empty_tensor_is_saved_as_it_is(saved, config):
    tensor = saved(torch.ones(0, 3), reduction_config=config, export_tensorboard=True)
    assert tensor.value(0).shape == (0, 3)


def test_a_tensor_larger_than_the_buffer(saved):
    expected = np.arange(3_000_000, dtype=np.float32)
    value = saved(torch.from_numpy(expected.copy()), max_buffer_bytes=1 << 20).value(0)
    np.testing.assert_array_equal(value, expected)


def test_autocast_does_not_reach_our_reductions(saved):
    values = torch.randn(1000)
    expected = values.double().norm().item()
    with torch.autocast("cpu", torch.bfloat16):
        tensor = saved(values, reduction_config=ReductionConfig(norms=["l2"]))
    assert tensor.reduction_value(0, "l2") == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_saved_tensor_can_still_be_resized(hooked, size):
    model, tensor = nn.Identity(), torch.ones(size)
    hooked(model)
    model(tensor)
    assert tensor.resize_(2 * size).shape == (2 * size,)


def test_inference_mode(saved):
    with torch.inference_mode():
        assert saved(torch.full((100_000,), 2)).value(0).sum() == 200_000


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        freed,
        lambda: torch.ones(3, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    ],
)
def test_an_unreadable_tensor_costs_one_warning_and_nothing_else(hooked, finish, warned, make):
    model = nn.Identity()
    hook = hooked(model, include_regex="output", strict=False)
    for _ in range(3):
        model((make(), torch.ones(1)))
    assert len(warned) == 1 and "Identity_output_0" in warned[0]
    trial = finish(hook)
    assert trial.tensor("Identity_output_1").steps() == [0, 1, 2]
    assert trial.faults() == {"tensors not saved": 3}


def test_per_sample_gradients_under_vmap_go_on(hooked, warned):
    model, x = nn.Linear(4, 1), torch.randn(3, 4)
    hooked(model, strict=False)
    per_sample = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
    assert torch.equal(per_sample, model.weight.expand(3, 4))
    assert len(warned) <= 1
