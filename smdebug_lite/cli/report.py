"""`report`: one HTML page that explains a run."""

from __future__ import annotations

import os
import re

import click

from smdebug_lite.cli import output
from smdebug_lite.core.values import size_text


@click.command()
@click.argument("run")
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    help="Where to write it. By default, NAME-report.html in this folder.",
)
@click.option("--follow", is_flag=True, help="Keep the page current until the job ends.")
@output.profiler_dir_option
def report(run: str, file: str | None, follow: bool, profiler_dir: str | None) -> int:
    """Write one HTML page that explains a run. It works offline, and can be mailed."""
    from smdebug_lite.report import report as reports  # The other commands start without it.

    name = os.path.basename(run.rstrip("/") if "://" in run else os.path.abspath(run))
    path = reports.writable(file or re.sub(r"[^\w.-]", "_", name) + "-report.html")
    told: list[str] = []

    def tell(written: reports.Report) -> None:
        if told[-1:] != [written.headline]:
            output.echo_paragraph(f"{reports.verdict_line(written)}.", bold=True)
        if not told:
            size = size_text(path.stat().st_size)
            click.echo(f"Wrote {output.safe(path)} ({size}). Open it in a browser.")
        told.append(written.headline)

    if follow:
        click.echo(f"Following {output.safe(run)} until its job ends. Ctrl-C stops.", err=True)
        reports.follow(run, path, profiler_dir, on_write=tell)
        click.echo("The job has ended, and the page is final.")
        return 0
    with output.progress("Reading") as on_progress:
        written = reports.Report(run, profiler_dir, on_progress=on_progress)
    written.save(path)
    tell(written)
    return 0
