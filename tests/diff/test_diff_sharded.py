"""A real FSDP job of two ranks, against the same training in one process."""

import pytest

from smdebug_lite.diff import diff
from tests.diff.written import where
from tests.distributed.launch import torchrun

pytest.importorskip("torch")

SCRIPT = """
    import sys

    import torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard

    import smdebug_lite

    out, rate = sys.argv[1], float(sys.argv[2])
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
    if ranks > 1:
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    every_step = smdebug_lite.SaveConfig(save_interval=1)
    hook = smdebug_lite.watch(model, out, save_all=True, save_config=every_step)
    for step in range(4):
        x, y = torch.randn(8, 4)[rank::ranks], torch.randn(8, 1)[rank::ranks]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    hook.close()
    distributed.destroy_process_group()
"""


@pytest.mark.long
def test_a_sharded_job_is_like_a_single_process(tmp_path):
    for name, ranks, rate in (("sharded", 2, "0.1"), ("alone", 1, "0.1"), ("faster", 1, "0.2")):
        torchrun(tmp_path, SCRIPT, str(tmp_path / name), rate, ranks=ranks)
    found = diff(tmp_path / "sharded", tmp_path / "alone")
    assert found.alike, found
    assert min(found.values_compared[stage] for stage in ("weights", "backward")) >= 4 * 4
    assert where(diff(tmp_path / "sharded", tmp_path / "faster")) == (0, "learning_rate")
    assert diff(tmp_path / "sharded", tmp_path / "sharded").alike
