"""Reading a JSON config as people really save it.

Accepted: UTF-8, -16 or -32 with or without a byte order mark, Windows-1252, any line ending,
comments (`//`, `/* */`, `#`) and trailing commas. Nothing in a config is ever evaluated.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugTypeError, SMDebugValueError

MAX_CONFIG_BYTES = 1 << 20

# Strings come first in both patterns, so that what lies inside one is never touched. They may end
# at the end of the text, which keeps the scan linear on a cut-off file.
_STRING = r'("(?:\\.|[^"\\])*"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*.*?(?:\*/|\Z)|[\u00a0\x1a]", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)


def read_config(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """Return the JSON object in the file. `what` names it in errors, as in "hook config"."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise SMDebugTypeError(f"The {what} must be given as a JSON file's path, not {path!r:.80}.")
    where = f"{what} {os.fspath(path)}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        raise SMDebugFileNotFoundError(f"The {where} does not exist. Check the path.") from None
    except OSError as error:
        raise SMDebugValueError(
            f"Cannot read the {where}: {error.strerror}. Name a readable JSON file."
        ) from None
    if len(data) > MAX_CONFIG_BYTES:
        raise SMDebugValueError(f"The {where} is over the limit of 1 MiB. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return parse_config(text, where)


def parse_config(text: str, where: str) -> dict[str, Any]:
    """Return the JSON object in `text`. `where` says in errors where the text came from."""
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(_blank_unless_string, text)
    if not text.strip():
        raise SMDebugValueError(f"The {where} is empty. It must hold a JSON object, such as {{}}.")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        fix = "Keys and text need straight double quotes, and entries a comma between them."
        if "escape" in error.msg:
            fix = "Write each backslash in a path or a regex twice."
        raise SMDebugValueError(
            f"The {where} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. {fix}"
        ) from None
    except (RecursionError, ValueError):
        raise SMDebugValueError(
            f"The {where} is nested too deeply or holds an endless number. Is it the right file?"
        ) from None
    if not isinstance(value, dict):
        raise SMDebugValueError(f"The {where} must hold a JSON object, in curly braces.")
    return value


def _blank_unless_string(match: re.Match[str]) -> str:
    # Blanks of the same length keep the line and column of a later error true.
    return match[1] or re.sub(r"[^\n]", " ", match[0])
