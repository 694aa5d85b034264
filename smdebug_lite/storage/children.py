"""Starting a helper of ours: another Python, which the job's signals and folders leave alone."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Its path begins with the job's working folder, whose files must not stand in for our imports.
_PROGRAM = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from {module} import main; main(*sys.argv[2:])"
)


def start_python(module: str, *arguments: str, **options: Any) -> subprocess.Popen[Any]:
    """Call `module.main(*arguments)` in a session of its own, which Ctrl-C does not reach.

    `options` are Popen's. Streams that they do not name are closed.
    """
    closed: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    program = _PROGRAM.format(module=module)
    return subprocess.Popen(
        [sys.executable, "-c", program, str(Path(__file__).parents[2]), *arguments],
        env={**os.environ, **_ONE_THREAD},
        start_new_session=True,
        **(closed | options),
    )
