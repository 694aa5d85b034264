"""Running Python in a real subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_script(folder, source, *args, env=None):
    """Start `source` as a script in `folder`, with its output piped."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script, *map(str, args)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(folder, source, *args, env=None, status=0):
    """Run `source` to its end, check its exit status, and return (stdout, stderr)."""
    with start_script(folder, source, *args, env=env) as process:
        try:
            out, err = process.communicate(timeout=180)
        finally:
            process.kill()
    assert process.returncode == status, err
    return out, err
