import numpy as np
import pytest

from smdebug_lite.capture.flight.log import FlightLog
from smdebug_lite.core.vitals import Incident
from tests.capture.toy_hook import ToyHook


@pytest.mark.parametrize("dtype", [str, bytes, object])
def test_without_save_data_a_batch_of_text_leaves_only_its_shape(tmp_path, dtype):
    hook = ToyHook(tmp_path)
    hook.run()
    log = FlightLog(hook._session.recorder, None, save_data=False, max_capture_bytes=1 << 20)
    batch = {"words": np.array(["private", "letter"], dtype), "ages": np.array([30.0, 50.0])}
    log.capture(hook._session.open_current(), Incident("spike", 0, ""), (batch, True))
    trial = hook.finish()
    assert trial.tensor("capture/words").shape(0) == (2,)
    assert trial.tensor("capture/ages").reduction_value(0, "mean") == 40
    assert not any(b"letter" in path.read_bytes() for path in tmp_path.rglob("*.tfevents"))
