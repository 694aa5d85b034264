"""The table `[tool.smdebug-lite]` of the project's pyproject.toml: defaults for `run`'s options."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from smdebug_lite.core.values import closest
from smdebug_lite.exceptions import SMDebugValueError

_TABLE, _MAX_BYTES = "smdebug-lite", 1 << 20

ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="NAME[:where]",
    help="Accept this finding: it is counted, but is no issue. Repeat it for several.",
)


def defaults(command: click.Command) -> dict[str, Any]:
    """The options of `run` in the nearest pyproject.toml at or above the working folder."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    path = next(filter(Path.is_file, files), None)
    if path is None or path.stat().st_size > _MAX_BYTES:
        return {}
    import tomli

    if _TABLE not in (text := path.read_text("utf-8-sig", "replace")):
        return {}  # Then a fault in it is none of our business.
    try:
        table = dict(tomli.loads(text).get("tool", {}).get(_TABLE, {}))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SMDebugValueError(f"Cannot read [tool.{_TABLE}] in {path}: {error}") from None
    options = {o.name: o for o in command.params if isinstance(o, click.Option) and o.name}
    del options["as_module"]
    chosen = {}
    for key, value in table.items():
        if (option := options.get(key.lower().replace("-", "_"))) is None:
            known = [name.replace("_", "-") for name in options]
            hint = closest(key, known) or f" It takes: {', '.join(known)}."
            raise SMDebugValueError(f"[tool.{_TABLE}] in {path} has no option {key!r:.80}.{hint}")
        texts = [
            str(each) for each in (value if option.multiple and type(value) is list else [value])
        ]
        try:
            values = [option.type.convert(each, None, None) for each in texts]
        except click.BadParameter as error:
            raise SMDebugValueError(f"{key} in {path} is wrong: {error.message}") from None
        chosen[str(option.name)] = values if option.multiple else values[0]
    return chosen
