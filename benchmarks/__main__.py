"""Runs the benchmarks: `python -m benchmarks [NAME ...] [--smdebug PYTHON]`.

Every module here with a list `BENCHMARKS` of functions that take `Settings` takes part.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import platform
import tempfile
from pathlib import Path

from benchmarks.harness import Settings


def main() -> None:
    here = Path(__file__).parent
    # Workload modules import frameworks, and belong in processes of their own.
    modules = [
        importlib.import_module(f"benchmarks.{module.name}")
        for module in pkgutil.iter_modules([str(here)])
        if "\nBENCHMARKS = " in (here / f"{module.name}.py").read_text()
    ]
    known = {function.__name__: function for m in modules for function in m.BENCHMARKS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    parser.add_argument("--smdebug", metavar="PYTHON", help="the Python of smdebug's environment")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the rounds")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark {min(unknown)!r}; choose from {', '.join(known)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print("Medians of interleaved rounds, with 95% confidence intervals in brackets.")
    for name in options.names or known:
        print(f"\n{name}: {(known[name].__doc__ or '').strip()}", flush=True)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            known[name](Settings(os.path.join(scratch, "run"), options.smdebug, options.effort))


if __name__ == "__main__":
    main()
