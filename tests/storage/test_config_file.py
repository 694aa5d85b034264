"""A config as people save it gives the clean file's result, or a message that names the cause."""

import codecs
import contextlib
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugTypeError, SMDebugValueError
from smdebug_lite.storage.config_file import parse_config, read_config

CLEAN = {"LocalPath": "s3://café/#1 /* a */", "steps": [1, 2], "regex": '\\d,]"'}
TEXT = json.dumps(CLEAN, ensure_ascii=False, indent=1)
ANNOTATED = f'// It\'s "mine\n{TEXT[:-2]}, # more, later\n/* "a": 1,\n */ }}\n'.replace(
    "2\n", "2,\n"
)

SAVED = {
    "utf-8": TEXT.encode(),
    "utf-8 with mark": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16 with mark": TEXT.encode("utf-16"),
    "utf-16 big-endian": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
    "comments and commas": ANNOTATED.encode(),
    "crlf": ANNOTATED.replace("\n", "\r\n").encode("utf-16"),
    "cr": ANNOTATED.replace("\n", "\r").encode(),
    "pasted from a web page": TEXT.replace("\n ", "\n\u00a0").encode(),
    "end-of-file byte": TEXT.encode() + b"\x1a",
}


@pytest.mark.parametrize("how", SAVED)
def test_reads_as_the_clean_file(tmp_path, how):
    (tmp_path / "c.json").write_bytes(SAVED[how])
    assert read_config(tmp_path / "c.json", "hook config") == CLEAN


def test_constants_in_any_letter_case():
    content = parse_config('{"True": True, "b": [FALSE, None, NULL, "None"]}', "config")
    assert content == {"True": True, "b": [False, None, None, "None"]}


WRONG = {
    "is empty": codecs.BOM_UTF8 + b" // nothing\n",
    "line 3, column 6.*straight double quotes": b"/* a\nb */ {\n\"a\": 'b'}",
    "line 1, column 2.*straight double quotes": "{\u201ca\u201d: 1}".encode(),
    "backslash": rb'{"LocalPath": "C:\data"}',
    "curly braces": b"[1]",
    "nested too deeply": b"[" * 10**5,
    "over 32 levels": b'{"a": ' + b"[" * 40 + b"]" * 40 + b', "a": 1}',
    "Remove the Markdown lines": b"```json\n{}\n```",
    "ends too early": b'{"a": [1, 2',
    "on the line where they open": b'{"a": "b\n}',
    "one pair of curly braces": b'{"a": 1}\n{"b": 2}',
    "must begin with {, not with 'LocalPath: a'": b"LocalPath: a\nb: 1",
    "limit of 1 MiB": b" " * 2**20 + b"{}",
    "not valid JSON": b'{"a": __import__("os").getpid()}',
}


@pytest.mark.parametrize("message", WRONG)
def test_names_the_file_and_the_cause(tmp_path, message):
    (tmp_path / "c.json").write_bytes(WRONG[message])
    with pytest.raises(SMDebugValueError, match=rf"hook config .*c\.json.*{message}"):
        read_config(tmp_path / "c.json", "hook config")


def test_what_is_no_file(tmp_path):
    with pytest.raises(SMDebugFileNotFoundError, match=r"c\.json does not exist"):
        read_config(tmp_path / "c.json", "hook config")
    with pytest.raises(SMDebugValueError, match="Name a readable JSON file"):
        read_config(tmp_path, "hook config")
    for wrong in ({"LocalPath": "a"}, 0, "a\0"):
        with pytest.raises(SMDebugTypeError, match="a JSON file's path"):
            read_config(wrong, "hook config")


TRICKY = st.text('/*#"\\,]} \n\u00a0a')


@given(st.dictionaries(TRICKY, TRICKY | st.lists(TRICKY)), st.booleans())
def test_text_within_strings_is_never_touched(content, escaped):
    assert parse_config(json.dumps(content, ensure_ascii=escaped), "config") == content


@given(st.sampled_from(list(SAVED.values())), st.integers(0, 150), st.integers(0, 9), st.binary())
def test_mangled_bytes_raise_only_our_error(tmp_path_factory, data, position, replaced, new):
    path = tmp_path_factory.getbasetemp() / "mangled.json"
    path.write_bytes(data[:position] + new + data[position + replaced :])
    with contextlib.suppress(SMDebugValueError):
        assert isinstance(read_config(path, "config"), dict)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text_that_looks_like_no_language_is_read_as_it_was_saved(tmp_path, encoding):
    pieces, chance = [*"^$|()_/aéü—“", ".*", "[0-9]+", "模型", "encoding: cp1252"], random.Random(0)
    for _ in range(200):
        config = {"a": "".join(chance.choices(pieces, k=chance.randint(1, 12)))}
        (tmp_path / "c.json").write_bytes(json.dumps(config, ensure_ascii=False).encode(encoding))
        assert read_config(tmp_path / "c.json", "hook config") == config
