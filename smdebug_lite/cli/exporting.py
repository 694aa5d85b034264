"""The .npy and .csv files that `show` writes."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from smdebug_lite.exceptions import SMDebugValueError

_CSV_CHUNK = 1 << 16

Row = dict[str, Any]


def columns_of(rows: list[Row]) -> list[str]:
    """The keys that any row has."""
    return list(dict.fromkeys(key for row in rows for key in row))


def write_npy(path: Path, arrays: Iterable[tuple[int, np.ndarray]], count: int | None) -> None:
    """One step at a time, so that the file may be larger than memory."""
    form = None
    with path.open("wb") as file:
        for step, value in arrays:
            value = value.astype(str) if value.dtype.kind == "O" else value
            if form is None:
                form = value.shape, value.dtype
                shape = value.shape if count is None else (count, *value.shape)
                header = {**np.lib.format.header_data_from_array_1_0(value), "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            elif form != (value.shape, value.dtype):
                raise SMDebugValueError(
                    f"At step {step} the tensor is {value.dtype} {value.shape}, and before it "
                    f"{form[1]} {form[0]}, so the steps cannot be stacked. Choose with --step."
                )
            value.tofile(file)


def statistics_lines(rows: list[Row]) -> Iterator[list[Any]]:
    """A header, and a line for each step."""
    yield (columns := columns_of(rows))
    yield from ([row.get(column, "") for column in columns] for row in rows)


def value_lines(arrays: Iterable[tuple[int, np.ndarray]]) -> Iterator[list[Any]]:
    """A header, and a line for each element."""
    yield ["step", "index", "value"]
    for step, value in arrays:
        flat = value.reshape(-1)
        for start in range(0, flat.size, _CSV_CHUNK):
            chunk = flat[start : start + _CSV_CHUNK].tolist()
            yield from ([step, index, item] for index, item in enumerate(chunk, start))


def write_csv(path: Path, lines: Iterable[list[Any]]) -> None:
    """Text stays text, also to a spreadsheet."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([_no_formula(cell) for cell in line] for line in lines)


def _no_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell[:1] in tuple("=+-@\t\r") else cell
