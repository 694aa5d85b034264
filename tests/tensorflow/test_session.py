"""The hook for monitored sessions."""

import json

import numpy as np
import pytest
import tensorflow as tf

import smdebug_lite.tensorflow as smd
from tests.tensorflow import toys
from tests.tensorflow.toys import assert_steps, batches, by_hand, make_hook, read

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def session_hook(folder, collections=(), **options):
    return make_hook(folder, collections, kind=smd.SessionHook, **options)


WEIGHTS = [toys.wave(shape, n) for n, shape in enumerate([(5, 4), (4,), (4, 3), (3,)])]


def network(x, y, use_resource=True):
    w1, b1, w2, b2 = (
        v1.Variable(value, name=path, use_resource=use_resource)
        for path, value in zip(toys.PATHS, WEIGHTS, strict=True)
    )
    hidden = tf.tanh(x @ w1 + b1, name="activation")
    return v1.losses.sparse_softmax_cross_entropy(y, tf.add(hidden @ w2, b2, name="logits"))


@pytest.mark.parametrize("use_resource", [True, False])
def test_saving_everything_changes_nothing_and_takes_no_batch(tmp_path, warned, use_resource):
    hook = session_hook(tmp_path, save_all=True, interval=2)
    iterator = v1.data.make_one_shot_iterator(
        tf.data.Dataset.from_tensor_slices(toys.data()).batch(4)
    )
    loss = network(*iterator.get_next(), use_resource)
    tf.identity(iterator.get_next()[0], name="another_batch")
    tf.identity(v1.placeholder(tf.float32), name="unfed")
    v1.assign_add(v1.trainable_variables()[1], tf.ones(4), name="unasked_update")
    optimizer = hook.wrap_optimizer(v1.train.GradientDescentOptimizer(toys.RATE))
    pairs = optimizer.compute_gradients(loss)
    train = optimizer.apply_gradients(pairs)
    with v1.train.MonitoredSession(hooks=[hook]) as session:
        while not session.should_stop():
            session.run(train)
    trial, steps = read(hook), list(by_hand(WEIGHTS, batches()))
    before = [WEIGHTS, *([step[name] for name in toys.WEIGHTS] for step in steps)]
    expected = [
        {
            loss.name: step["batch_loss"],
            "activation:0": step["hidden/outputs"],
            pairs[0][0].name: step["gradients/hidden/kernelGrad"],
            **{f"{path}:0": value for path, value in zip(toys.PATHS, weights, strict=True)},
        }
        for step, weights in zip(steps, before, strict=False)
    ]
    for name in expected[0]:
        for n in (0, 2, 4):
            np.testing.assert_allclose(trial.tensor(name).value(n), expected[n][name], atol=1e-5)
    assert trial.tensor_names(regex="another_batch|unfed|unasked_update") == []
    assert warned == []


def test_fetches_are_added_only_when_due_and_fed(tmp_path):
    hook = session_hook(tmp_path, include_regex="^logits:0", interval=2)
    x, y = v1.placeholder(tf.float32, (None, 5)), v1.placeholder(tf.int64, (None,))
    loss, asked = network(x, y), []
    before_run = hook.before_run
    hook.before_run = lambda context: asked.append(before_run(context)) or asked[-1]
    hook.set_mode(smd.modes.TRAIN)
    with v1.train.MonitoredSession(hooks=[hook]) as session:
        for inputs, labels in batches()[:3]:
            session.run({"loss": [loss]}, {x: inputs, y: labels})
        hook.set_mode(smd.modes.PREDICT)
        logits = session.run("logits:0", {x.name: inputs})
    trial = read(hook)
    assert [len(args.fetches) if args else 0 for args in asked] == [2, 0, 2, 1]
    assert trial.tensor(loss.name).steps() == [0, 2]
    np.testing.assert_array_equal(trial.tensor("logits:0").value(0, smd.modes.PREDICT), logits)


def test_sparse_gradients_slots_and_tensors_added_by_hand(tmp_path):
    hook = session_hook(tmp_path, ["gradients", "optimizer_variables", "mine"])
    table = v1.Variable(np.ones((3, 2), np.float32), name="table")
    rows = tf.gather(table, [2, 2, 0], name="rows")
    hook.add_to_collection("mine", [table, rows, tf.constant(["é"], name="text")])
    train = hook.wrap_optimizer(v1.train.MomentumOptimizer(1, 0.5)).minimize(tf.reduce_sum(rows))
    hook.set_mode(smd.modes.TRAIN)
    with v1.train.MonitoredSession(hooks=[hook]) as session:
        session.run(train), session.run(train)
    trial, gradient = read(hook), np.array([[1, 1], [0, 0], [2, 2]])
    (name,) = trial.tensor_names(collection="gradients")
    expected = [
        {name: gradient, "table/Momentum:0": n * gradient, "table:0": 1 - n * gradient}
        for n in range(2)
    ]
    assert_steps(trial, expected, [0, 1])
    assert trial.tensor(rows.name).value(1).tolist() == [[-1, -1], [-1, -1], [0, 0]]
    assert trial.tensor("text:0").value(1).tolist() == ["é"]


def test_unknown_gradients_get_advice(tmp_path, warned):
    hook = session_hook(tmp_path, ["gradients", "weights"])
    train = v1.train.GradientDescentOptimizer(1).minimize(v1.Variable(3.0, name="w") ** 2)
    with v1.train.MonitoredSession(hooks=[hook]) as session:
        session.run(train), session.run(train)
    assert read(hook).tensor("w:0").value(1).tolist() == [-3]
    assert len(warned) == 1 and "wrap_optimizer" in warned[0]


@pytest.mark.parametrize(
    ("hook_type", "name"),
    [("session", "SessionHook"), ("estimator", "EstimatorHook"), (None, "Hook")],
)
def test_get_hook_makes_each_kind_from_a_config(tmp_path, hook_type, name):
    config = tmp_path / "hook.json"
    settings = {"CollectionName": "weights", "CollectionParameters": {"save_interval": "3"}}
    content = {"LocalPath": str(tmp_path / "run"), "CollectionConfigurations": [settings]}
    config.write_text(json.dumps(content))
    assert smd.get_hook(hook_type) is None
    hook = smd.get_hook(hook_type, config, create_if_not_exists=True)
    assert type(hook) is getattr(smd, name) and smd.get_hook() is hook
    assert "weights" in hook.include_collections
