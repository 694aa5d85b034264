"""The checksum by which replicas are compared."""

import pytest
import torch

from smdebug_lite.pytorch.watching.probes import _PRIME, _bit_sum


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bfloat16", "float16", "complex64", "int8"]
)
@pytest.mark.parametrize("shape", [(), (3,), (4, 5)])
def test_any_one_changed_bit_shows(dtype, shape):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * 9).to(getattr(torch, dtype))
    usual, octets = int(_bit_sum(weight)) % _PRIME, weight.reshape(-1).view(torch.uint8)
    for bit in range(8 * len(octets)):
        octets[bit // 8] ^= 1 << bit % 8
        assert int(_bit_sum(weight)) % _PRIME != usual
        octets[bit // 8] ^= 1 << bit % 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_where_a_weight_lies_in_memory_does_not_show(dtype):
    torch.manual_seed(0)
    buffer = torch.randn(17).to(dtype)
    for view in (buffer[1:9], buffer[:16:2], buffer[1:].view(4, 4).T):
        assert _bit_sum(view) == _bit_sum(view.contiguous().clone())
