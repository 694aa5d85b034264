"""The report of a run in S3."""

from smdebug_lite.cli import main
from smdebug_lite.rules import check


def test_the_command_writes_here_and_the_rule_into_the_run(bucket, smdebug_run, monkeypatch):
    folder = smdebug_run("pytorch_profiler")
    bucket.upload(folder)
    monkeypatch.chdir(folder.parent)
    assert main(["report", bucket.run]) == 0
    page = (folder.parent / "run-report.html").read_text()
    assert (
        bucket.run in page and "Top CPU operators" in page and "Top Python functions</h3>" in page
    )
    (written,) = (f for f in check(bucket.run, "ProfilerReport") if f.rule == "ReportPage")
    key = written.evidence["report"].removeprefix(f"s3://{bucket.name}/")
    assert b"Step durations</h3>" in bucket.read(key)
