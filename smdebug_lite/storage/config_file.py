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

import rapidjson

from smdebug_lite.core.values import JsonObject
from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugTypeError, SMDebugValueError

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_DEPTH = 32

# What people who know Python write, and what an editor leaves. Strings come first, and so stay.
_SPELLINGS = {"#": "//", "none": "null", "\r": "\n", "\u00a0": " ", "\x1a": " "}
_SPELLED = re.compile(
    r'("(?:\\.|[^"\\\r\n])*"?)|[#\u00a0\x1a]|\r(?!\n)|\b(?ai:true|false|null|none)\b'
)
_FIXES = {
    "escape": "Write each backslash in a path or a regex twice.",
    "encoding in string": "Close the quotes on the line where they open, with no tab between them.",
    "followed by other": "All settings belong inside one pair of curly braces.",
}


class _Decoder(rapidjson.Decoder):
    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: Any) -> JsonObject:
        return JsonObject(pairs)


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
    from charset_normalizer import from_bytes  # Most jobs have no config.

    # No reading is refused for looking odd, as regexes do; and Unicode comes first.
    encodings = ["utf_8", json.detect_encoding(data), "cp1252"]
    readings = from_bytes(data, cp_isolation=encodings, threshold=9, preemptive_behaviour=False)
    if (text := min(readings, key=lambda r: r.encoding == "cp1252", default=None)) is None:
        raise SMDebugValueError(f"The {where} is not text. Save it as UTF-8.")
    return parse_config(str(text), where)


def parse_config(text: str, where: str) -> dict[str, Any]:
    """Return the JSON object in `text`. `where` says in errors where the text came from."""
    text = _SPELLED.sub(lambda m: m[1] or _SPELLINGS.get(m[0].lower(), m[0].lower()), text)
    data = text.encode(errors="replace")
    try:
        value = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(data)
        _check_depth(value)
    except rapidjson.JSONDecodeError as error:
        raise SMDebugValueError(f"The {where} {_what_is_wrong(data, str(error))}") from None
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


def _what_is_wrong(data: bytes, error: str) -> str:
    place, _, cause = error.partition(": ")
    offset = int(place.rpartition(" ")[2])
    before, rest = (
        part.decode(errors="replace") for part in (data[:offset], data[offset:].strip())
    )
    if "is empty" in cause:
        return "is empty. It must hold a JSON object, such as {}."
    fix = "Keys and text need straight double quotes, and entries a comma between them."
    if rest.startswith("```"):
        fix = "Remove the Markdown lines with ``` around it."
    elif not rest:
        fix = "It ends too early: close each quote and bracket."
    elif not before.strip():
        fix = f"It must begin with {{, not with {rest.splitlines()[0]!r:.40}."
    fix = next((known for words, known in _FIXES.items() if words in cause), fix)
    *lines, last = before.split("\n")
    return f"is not valid JSON at line {len(lines) + 1}, column {len(last) + 1}: {cause} {fix}"
