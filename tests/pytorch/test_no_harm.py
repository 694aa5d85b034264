"""The job goes as it would without us: same numbers, same files, same processes."""

import copy
import gc
import pickle
import signal
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.pytorch import ReductionConfig, create_trial, get_hook
from tests.pytorch.toys import Mlp, batch, sgd, train
from tests.scripts import ROOT, run_script, start_script

SET_UP = """
        import os, sys, torch
        import smdebug_lite.pytorch as smd

        def hooked_model(**options):
            hook = smd.Hook("run", save_all=True, save_config=smd.SaveConfig(save_interval=1),
                            **options)
            model = torch.nn.Linear(300, 100)
            hook.register_module(model)
            return hook, model, torch.optim.SGD(model.parameters(), lr=1)

        def step(hook, model, optimizer):
            optimizer.zero_grad()
            model(torch.ones(300)).sum().backward()
            optimizer.step()
            hook.save_scalar("step", hook.step)
"""


def assert_whole(trial):
    for step in trial.steps():
        assert len(trial.tensor_names(step=step, regex="Linear")) == 6
        assert (trial.tensor("gradient/Linear_weight").value(step) == 1).all()
        assert trial.tensor("scalar/step").value(step) == step


@pytest.mark.parametrize("reductions", [None, ReductionConfig(["std"], ["max"], ["l2"])])
def test_losses_weights_and_random_state_are_bit_identical(hooked, reductions):
    def run(with_hook):
        torch.manual_seed(3)
        model = nn.Sequential(
            nn.Linear(4, 20_000), nn.BatchNorm1d(20_000), nn.ReLU(True), nn.Dropout(), Mlp().act
        )
        if with_hook:
            hooked(model, every=2, reduction_config=reductions, export_tensorboard=True)
        losses = train(model, torch.optim.AdamW(model.parameters()), 6)
        return losses, [*model.state_dict().values(), torch.get_rng_state()]

    (losses, tensors), (hooked_losses, hooked_tensors) = run(False), run(True)
    assert losses == hooked_losses
    assert all(map(torch.equal, tensors, hooked_tensors))


def test_copies_record_nothing_and_keep_the_users_own_hooks(hooked):
    model, criterion, seen = Mlp(), nn.MSELoss(), []
    model.act.register_forward_hook(lambda *args: seen.append(1))
    hook = hooked(model)
    hook.register_loss(criterion)
    model(batch(0))
    for twin in (copy.deepcopy(model), copy.copy(model)):
        twin(batch(0))
    assert (hook.step, len(seen)) == (0, 3)
    assert b"smdebug" not in pickle.dumps(criterion)


def test_a_saved_model_loads_without_this_package(hooked, tmp_path):
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    hooked(model)
    expected = model(torch.ones(4)).sum().item()  # A due step, with a hook on every module.
    torch.save(model, tmp_path / "saved.pt")
    (tmp_path / "pickled.pkl").write_bytes(pickle.dumps(model))
    source = """
        import pickle, sys, torch
        sys.modules["smdebug_lite"] = None
        saved = torch.load("saved.pt", weights_only=False)
        for model in saved, pickle.load(open("pickled.pkl", "rb")):
            assert not any(m._forward_pre_hooks_with_kwargs for m in model.modules())
            print(model(torch.ones(4)).sum().item())
    """
    assert run_script(tmp_path, source)[0].split() == [str(expected)] * 2


def test_a_copy_of_the_hook_itself_is_inert(hooked, finish, warned):
    model = Mlp()
    model.hook = hook = hooked(model)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin.hook.save_scalar("from_copy", 1.0)
    hook.save_scalar("from_original", 1.0)
    assert get_hook() is hook
    assert (finish(hook).tensor_names(), warned) == (["scalar/from_original"], [])


def test_an_open_hook_keeps_no_model_or_graph_alive(hooked):
    model = Mlp()
    hooked(model)
    optimizer = sgd(model)
    output = model(batch(0))
    output.sum().backward()
    optimizer.step()
    references = [weakref.ref(part) for part in (model, model.first.weight, output, optimizer)]
    del model, output, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_neither_hang_nor_record(tmp_path, method):
    source = f"""{SET_UP}
        job = hooked_model()  # At the top level, which a spawned worker runs again.

        class Data(torch.utils.data.Dataset):
            hook = job[0]

            def __len__(self):
                return 3

            def __getitem__(self, i):
                self.hook.save_scalar("from_worker", i)
                return job[1](torch.ones(300)).detach()

        if __name__ == "__main__":
            step(*job)
            options = dict(num_workers=2, multiprocessing_context="{method}")
            for _ in torch.utils.data.DataLoader(Data(), **options):
                step(*job)
    """
    _, err = run_script(tmp_path, source)
    trial = create_trial(tmp_path / "run")
    assert [point.step for point in trial.tensor("scalar/step").history()] == [0, 1, 2, 3]
    assert trial.steps() == [0, 1, 2, 3] and not trial.has_tensor("scalar/from_worker")
    assert_whole(trial)
    assert err.count("[smdebug_lite]") == 2


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("work()", 0),
        ("work(); raise ValueError", 1),
        ("work(); os.kill(os.getpid(), 2); sys.stdin.read()", -signal.SIGINT),
        ("work(); os.fork() or sys.exit(); os.wait()", 0),
        ("work(); os.chdir('..')", 0),
        (
            "torch.multiprocessing.get_context('fork').Process(target=work).start()",
            0,
        ),
    ],
)
def test_a_script_that_never_closes_the_hook_loses_nothing(tmp_path, ending, status):
    source = f"""{SET_UP}
        def work():
            job = hooked_model(export_tensorboard=True)
            for _ in range(5):
                step(*job)
        {ending}
    """
    out, err = run_script(tmp_path, source, status=status)
    trial = create_trial(tmp_path / "run")
    assert trial.steps() == list(range(5))
    assert len(trial.tensor("scalar/step").history()) == 5
    assert (tmp_path / "run/training_job_end.ts").exists()
    assert_whole(trial)
    if status == 0:
        assert len((out + err).splitlines()) == 2


def test_a_killed_run_reads_whole_and_can_be_resumed(tmp_path, hooked, finish):
    source = f"""{SET_UP}
        job = hooked_model()
        job[0].set_mode(smd.modes.TRAIN)
        while True:
            step(*job)
    """
    profiled = {"SMPROFILER_CONFIG_PATH": str(ROOT / "config/profiler.json")}
    with start_script(tmp_path, source, env=profiled) as process:
        try:
            while len(list(tmp_path.glob("run/index/*/*.json"))) < 40:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            with pytest.raises(SMDebugRuntimeError, match=f"process {process.pid}"):
                hooked(resume=True)
            assert_whole(create_trial(tmp_path / "run", range_steps=(0, 40)))
        finally:
            process.kill()
    assert create_trial(tmp_path / "run", profiler=True).job_finished()
    before = create_trial(tmp_path / "run")
    steps, last_scalar = before.steps(), before.tensor("scalar/step").steps()[-1]
    assert steps == list(range(len(steps)))
    assert_whole(before)

    model = Mlp()
    hook = hooked(model, resume=True)
    hook.set_mode("TRAIN")
    output = model(batch(0))
    after = finish(hook)
    assert after.steps() == [*steps, hook.step] and hook.step > last_scalar
    assert after.mode_step(hook.step) > steps[-1]
    np.testing.assert_array_equal(after.tensor("Mlp_output_0").value(hook.step), output.detach())


def test_a_disk_that_fills_up_does_not_stop_training(tmp_path):
    source = f"""{SET_UP}
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        job = hooked_model()
        for limit in (-1, 1000, -1):  # The kernel refuses to let any file grow past the limit.
            job[0].flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            for _ in range(4):
                step(*job)
    """
    _, err = run_script(tmp_path, source)
    trial = create_trial(tmp_path / "run")
    assert {0, 1, 2, 8, 9, 10, 11} <= set(trial.steps()) and 5 not in trial.steps()
    assert trial.faults()["steps not written"] == 12 - len(trial.steps())
    assert "File too large" in err and "Problems: " in err and len(err.splitlines()) <= 4
    assert not list(tmp_path.glob("run/**/*.tmp"))
    assert_whole(trial)


@pytest.mark.parametrize(("include_workers", "writers"), [("one", 1), ("all", 2)])
@pytest.mark.long
def test_workers_under_ddp(tmp_path, include_workers, writers):
    source = f"""
        import sys, torch, smdebug_lite.pytorch as smd
        rank = int(sys.argv[1])
        meeting = "file://{tmp_path}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        model = torch.nn.Linear(2, 1)
        hook = smd.Hook("../run", save_all=True, include_workers="{include_workers}", strict=True)
        hook.register_module(model)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(torch.full((2,), 1.0 + rank)).backward()
        hook.close()
        torch.distributed.destroy_process_group()
    """
    for rank in "01":
        (tmp_path / rank).mkdir()
    with start_script(tmp_path / "1", source, 1, env={"GLOO_SOCKET_IFNAME": "lo"}) as other:
        try:
            run_script(tmp_path / "0", source, 0, env={"GLOO_SOCKET_IFNAME": "lo"})
            assert other.wait(60) == 0
        finally:
            other.kill()
    trial = create_trial(tmp_path / "run")
    assert trial.workers() == ["worker_0", "worker_1"][:writers]
    assert (tmp_path / "run/training_job_end.ts").exists()
    for rank, worker in enumerate(trial.workers()):
        assert trial.tensor("Linear_input_0").value(0, worker=worker).tolist() == [1 + rank] * 2
        averaged = trial.tensor("gradient/Linear_weight").value(0, worker=worker)
        assert averaged.tolist() == [[1.5, 1.5]]
