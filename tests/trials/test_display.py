"""A trial in a notebook, as IPython formats it."""

from xml.etree import ElementTree

import numpy as np
import pytest

from smdebug_lite.core.vitals import STEP_LAYOUT, StepVitals
from smdebug_lite.storage.vitals import VitalsWriter, pack
from smdebug_lite.trials import create_trial
from tests.trials.runs import Worker

ODD = "</script><b>"


def shown(folder):
    formatters = pytest.importorskip("IPython.core.formatters")
    html = formatters.DisplayFormatter().format(create_trial(folder))[0]["text/html"]
    return ElementTree.fromstring(html.replace("<br>", "<br/>"))


def test_it_lists_names_as_text_and_draws_a_spike(tmp_path):
    worker = Worker(tmp_path / "<i>")
    assert "none" in "".join(shown(tmp_path / "<i>").itertext())
    worker.step(7, {ODD: [1]})
    losses = np.ones(5000)
    losses[2501], losses[-1] = 9, np.nan
    rows = [(n, n, 0, StepVitals(loss, has_loss=1)) for n, loss in enumerate(losses)]
    VitalsWriter(worker.store, 0, worker.name).write({STEP_LAYOUT: pack(STEP_LAYOUT, rows)})
    page = shown(tmp_path / "<i>")
    text = "".join(page.itertext())
    assert ODD in text and "<i>" in text and "from 1 to nan" in text and "5,000" in text
    points = [point.split(",") for point in page.find(".//polyline").get("points").split()]
    (peak,) = (float(x) for x, y in points if float(y) < 2)
    assert 150 < peak < 170
