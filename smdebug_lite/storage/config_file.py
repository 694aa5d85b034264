"""Reading a JSON config as people really save it.

Accepted: UTF-8, -16 or -32 with or without a byte order mark, Windows-1252, any line ending,
comments (`//`, `/* */`, `#`), trailing commas, `None` for null, and true, false and null in any
letter case. Nothing in a config is ever evaluated.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

from smdebug_lite.core.values import JsonObject
from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugTypeError, SMDebugValueError

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_DEPTH = 32

# Strings come first in each pattern, so that what lies inside one is never touched. They may end
# at the end of the text, which keeps the scan linear on a cut-off file.
_STRING = r'("(?:\\.|[^"\\])*"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*.*?(?:\*/|\Z)|[\u00a0\x1a]", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)
_CONSTANT = re.compile(_STRING + r"|\b(?ai:true|false|null|none)\b", re.DOTALL)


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
    text = _CONSTANT.sub(lambda match: match[1] or match[0].lower().replace("none", "null"), text)
    if not text.strip():
        raise SMDebugValueError(f"The {where} is empty. It must hold a JSON object, such as {{}}.")
    try:
        value = json.loads(text, object_pairs_hook=JsonObject)
        _check_depth(value)
    except json.JSONDecodeError as error:
        raise SMDebugValueError(
            f"The {where} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. {_how_to_fix(error)}"
        ) from None
    except (RecursionError, ValueError):
        raise SMDebugValueError(
            f"The {where} is nested too deeply (over {MAX_CONFIG_DEPTH} levels) or holds an "
            "endless number. Is it the right file?"
        ) from None
    if not isinstance(value, dict):
        raise SMDebugValueError(f"The {where} must hold a JSON object, in curly braces.")
    return value


def _check_depth(value: object, depth: int = 0) -> None:
    """What `json` can just read is too deep for `repr`, and so for our own messages."""
    if depth > MAX_CONFIG_DEPTH:
        raise RecursionError
    if isinstance(value, JsonObject | list):
        for item in value if isinstance(value, list) else (item for _, item in value.pairs):
            _check_depth(item, depth + 1)


def _how_to_fix(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :].strip()
    if rest.startswith("```"):
        return "Remove the Markdown lines with ``` around it."
    if "escape" in error.msg:
        return "Write each backslash in a path or a regex twice."
    if not rest or "Unterminated" in error.msg:
        return "It ends too early: close each quote and bracket."
    if "control character" in error.msg:
        return "Close the quotes on the line where they open, with no tab between them."
    if "Extra data" in error.msg:
        return "All settings belong inside one pair of curly braces."
    if not error.doc[: error.pos].strip():
        return f"It must begin with {{, not with {rest.splitlines()[0]!r:.40}."
    return "Keys and text need straight double quotes, and entries a comma between them."


def _blank_unless_string(match: re.Match[str]) -> str:
    # Blanks of the same length keep the line and column of a later error true.
    return match[1] or re.sub(r"[^\n]", " ", match[0])
