"""USE_SMDEBUG=false, and a setting that can save nothing."""

import psutil
import pytest
import torch

import smdebug_lite.pytorch as smd
from smdebug_lite import watch
from smdebug_lite.auto.automatic import watch_script
from smdebug_lite.core import threads
from smdebug_lite.exceptions import InvalidCollectionConfiguration
from tests.auto import jobs

network, train = jobs.training()


@pytest.fixture
def switched_off(tmp_path, monkeypatch, capfd):
    """Gives a check that nothing of ours is there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_SMDEBUG", "false")
    before = set(threads.running()), psutil.Process().children()

    def check(*modules):
        assert set(threads.running()) <= before[0] and psutil.Process().children() == before[1]
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in modules)
        assert list(tmp_path.iterdir()) == []
        assert "smdebug" not in capfd.readouterr().err

    return check


def call_shared_methods(hook):
    hook.set_mode(smd.modes.TRAIN)
    hook.set_step(3)
    hook.get_collection("mine").include("x")
    hook.save_scalar("accuracy", 0.5)
    hook.save_tensor("x", [1, 2], "mine")
    with hook.span("part"):
        assert not hook.should_save_tensor_or_collection("x", "mine")
    hook.export_collections()
    hook.flush()


@pytest.mark.parametrize("kind", ["Hook", "watch", "config"])
def test_a_pytorch_hook_does_nothing_and_takes_every_call(kind, switched_off, tmp_path_factory):
    model, loss, backward = network(), torch.nn.MSELoss(), torch.autograd.backward
    config = tmp_path_factory.mktemp("config") / "hook.json"
    config.write_text('{"LocalPath": "run"}')
    hook = {
        "Hook": lambda: smd.Hook("run", True, include_collections=["weights", "wieghts"]),
        "watch": lambda: watch(model),
        "config": lambda: smd.Hook.create_from_json_file(config),
    }[kind]()
    with hook:
        hook.register_module(model)
        hook.register_loss(loss)
        hook.mark_step()
        train(model, 2)
        hook.record_tensor_value("my_loss", torch.ones(1))
        call_shared_methods(hook)
        switched_off(*model.modules(), loss)
        assert torch.autograd.backward is backward
    switched_off()


def test_watch_script_patches_nothing(switched_off):
    model, original = network(), torch.optim.Optimizer.add_param_group
    watcher = watch_script("run")
    train(model, 2)
    switched_off(*model.modules())
    assert torch.optim.Optimizer.add_param_group is original
    watcher.close()


def test_a_keras_hook_does_nothing_and_takes_every_call(switched_off):
    import keras
    import tensorflow as tf

    from smdebug_lite.tensorflow import KerasHook, SessionHook

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    hook, optimizer = KerasHook("run", save_all=True), keras.optimizers.SGD()
    names, x = set(vars(optimizer)), tf.ones([4, 2])
    for each in (hook, SessionHook("run")):
        assert each.wrap_optimizer(optimizer) is optimizer
        assert set(vars(optimizer)) == names
        call_shared_methods(each)
    hook.register_model(model)
    model.compile(optimizer, "mse", run_eagerly=True)
    model.fit(x, x[:, :1], callbacks=[hook], verbose=0)
    with hook.profiler(), hook.wrap_tape(tf.GradientTape()) as tape:
        assert type(tape) is tf.GradientTape
    switched_off()
    hook.close()


def test_a_collection_that_can_match_nothing_costs_a_warning(tmp_path, warned):
    model = network()
    with smd.Hook(tmp_path, include_collections=["wieghts", "biases"]) as hook:
        hook.register_module(model)
        train(model, 2)
    assert len(warned) == 1 and "Closest: 'weights'" in warned[0]
    assert len(smd.create_trial(tmp_path).tensor_names(collection="biases")) == 2


def test_strict_mode_raises_for_it(tmp_path):
    model = network()
    smd.Hook(tmp_path, include_collections=["wieghts"], strict=True).register_module(model)
    with pytest.raises(InvalidCollectionConfiguration, match="Closest: 'weights'"):
        train(model, 1)
