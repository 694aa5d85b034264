import keras
import pytest


@pytest.fixture(params=["keras", "tf_keras"])
def k(request):
    """Each generation of Keras."""
    return pytest.importorskip(request.param)


@pytest.fixture
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")
