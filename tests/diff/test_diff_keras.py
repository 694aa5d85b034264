"""Real Keras jobs. Their layers have no names, so Keras numbers them on from job to job."""

import itertools

import numpy as np
import pytest

import smdebug_lite
from smdebug_lite import SaveConfig
from smdebug_lite.diff import diff
from smdebug_lite.diff.sides import Side

keras = pytest.importorskip("keras")
smd = pytest.importorskip("smdebug_lite.tensorflow")

pytestmark = pytest.mark.xdist_group("diff_keras")


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("keras"), itertools.count()

    def fit(seed=0, activation="tanh", spoiled=None, watch=False, **sgd):
        rng, path = np.random.default_rng(0), folder / str(next(numbers))
        x, y = rng.standard_normal((12, 4), np.float32), rng.standard_normal((12, 2), np.float32)
        if spoiled:
            x[spoiled] += 1
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Dense(8), keras.layers.Activation(activation), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(**{"learning_rate": 0.05, **sgd}), "mse")
        if watch:
            hook = smdebug_lite.watch(model, path)
        else:
            hook = smd.KerasHook(path, save_all=True, save_config=SaveConfig(save_interval=1))
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[hook] * (not watch))
        hook.close()
        return path, [layer.name for layer in layers]

    return fit


@pytest.fixture(scope="module")
def base(fit):
    return fit()


def test_numbered_layers_are_lined_up(fit, base):
    other, layers = fit()
    found = diff(base[0], other)
    assert found.alike and not found.only_in_a and not found.only_in_b
    assert found.lined_up == dict(zip(base[1], layers, strict=True))


@pytest.mark.parametrize(
    ("change", "step", "name", "meaning"),
    [
        ({"seed": 1}, 0, "{0}/outputs", "initial weights"),
        ({"spoiled": (5, 2)}, 1, "inputs", "Different data"),
        ({"activation": "relu"}, 0, "{1}/outputs", "makes another output"),
        ({"learning_rate": 0.1}, 0, "SGD/learning_rate:0", "learning rates"),
        ({"weight_decay": 0.5}, 0, "{0}/weights/{0}/kernel:0", "optimizer differs"),
    ],
)
def test_a_planted_difference_is_placed_and_explained(fit, base, change, step, name, meaning):
    found = diff(base[0], fit(**change)[0])
    assert (found.first.place.step, found.first.place.name) == (step, name.format(*base[1]))
    assert meaning in found.meaning
    rates = [setting[1:] for setting in found.settings if "learning rate" in setting.name]
    assert rates == [("0.05", "0.1")] * ("learning_rate" in change)


@pytest.mark.long
def test_vitals(fit):
    watched, layers = fit(watch=True)
    assert diff(watched, fit(watch=True)[0]).alike
    found = diff(watched, fit(watch=True, activation="relu")[0])
    assert (found.first.place.step, found.first.place.name) == (0, layers[1])


def test_the_order_of_smdebugs_own_runs(smdebug_run):
    side = Side("A", smdebug_run("keras_fit"), [])
    names = [name for name, _ in side.in_order(side.source.parts(2)["worker_0"])]
    expected = [
        "inputs",
        "hidden/outputs",
        "out/outputs",
        "predictions",
        "loss",
        "gradients/out/kernelGrad",
        "gradients/hidden/kernelGrad",
        "hidden/weights/hidden/kernel:0",
        "out/weights/out/kernel:0",
        "accuracy",
    ]
    assert [name for name in names if name in expected] == expected


def test_smdebugs_runs_with_two_optimizers(smdebug_run):
    found = diff(smdebug_run("keras_fit"), smdebug_run("keras_fit_plain"))
    assert (found.first.place.step, found.first.place.stage) == (0, "updated weights")
    assert found.last_agreed.name == "loss"
