import json

from tests.auto import jobs
from tests.scripts import ROOT


def test_vitals_and_findings_reach_mlflows_store(tmp_path):
    code, _, err = jobs.finish(jobs.start_python(tmp_path, ROOT / "examples" / "watch_mlflow.py"))
    assert code == 0, err
    [losses] = (tmp_path / "mlruns").glob("*/*/metrics/loss")
    rows = [line.split() for line in losses.read_text().splitlines()]
    assert [int(row[2]) for row in rows] == [0, 10, 20, 30, 40, 50]
    assert float(rows[-1][1]) < float(rows[0][1])
    finding = json.loads(
        (losses.parents[1] / "artifacts/findings/NonFiniteOrigin.json").read_text()
    )
    assert finding["step"] == 55
