"""Measures the contract: `python -m harm [--size N]... [--watch] [KIND]...`."""

from __future__ import annotations

import sys

import click

from harm import harness, table

_SCRIPTS = ("on_host.py", "with_keras.py")


@click.command()
@click.option("--size", "sizes", multiple=True, type=float, default=(1, 10), show_default=True)
@click.option("--watch", is_flag=True, help="Have the script call watch, in place of run.")
@click.argument("kinds", nargs=-1)
def main(sizes: tuple[float, ...], watch: bool, kinds: tuple[str, ...]) -> None:
    """Run these kinds of job, or all, bare and recorded. Fails if one breaks the contract."""
    known = {kind: script for script in _SCRIPTS for kind in table.kinds_in(script)}
    if unknown := set(kinds) - known.keys():
        raise click.UsageError(f"There is no job {min(unknown)!r}. There are: {', '.join(known)}.")
    print(table.HEADER)
    breaches = []
    for kind in kinds or known:
        for size in sizes:
            for row in table.measure(
                known[kind], [kind], size, harness.WATCH if watch else harness.RUN
            ):
                print(row, flush=True)
                breaches += [f"{kind}, size {size:g}: {breach}" for breach in row.breaches()]
    sys.exit("\n".join(breaches) or 0)


main()
