"""Norms of sharded parameters, put together from the part that each worker has written."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from smdebug_lite.core.vitals import PART_OF, Layout

_WHOLE_OF = {part: whole for whole, part in PART_OF.items()}


class Wholes:
    """The norms of one layout's table, from the rows of every worker in its group."""

    def __init__(self, layout: Layout, parts: Iterable[np.ndarray]) -> None:
        self._norms = [n for n, column in enumerate(layout.columns) if column in _WHOLE_OF]
        parts = list(parts)
        self._steps = np.unique(np.concatenate([rows["global_step"] for rows in parts]))
        shape = (len(self._steps), *parts[0]["values"].shape[1:-1], len(self._norms))
        squares, infinite = np.zeros(shape), np.zeros(shape, bool)
        counts = np.zeros(len(self._steps), int)
        for rows in parts:
            places = np.searchsorted(self._steps, rows["global_step"])
            values = rows["values"][..., self._norms].astype(np.float64)
            squares[places] += values * values
            infinite[places] |= np.isinf(values)
            counts[places] += 1
        self._complete = counts == layout.parts
        squares[~self._complete] = np.nan
        self._values = np.where(infinite, np.inf, np.sqrt(squares))

    def fill(self, layout: Layout, rows: np.ndarray) -> tuple[Layout, np.ndarray]:
        """One worker's rows, with norms of the whole. Rows of layers need every worker's part."""
        places = np.searchsorted(self._steps, rows["global_step"])
        kept = self._complete[places] if layout.layers else np.ones(len(rows), bool)
        rows, columns = rows[kept], tuple(_WHOLE_OF.get(c, c) for c in layout.columns)
        values = rows["values"]
        with np.errstate(all="ignore"):
            values[..., self._norms] = self._values[places[kept]]
            if "update_ratio" in columns and "weight_norm" in columns:
                updates = values[..., columns.index("update_ratio")]
                weights = values[..., columns.index("weight_norm")]
                np.divide(updates, weights, out=updates, where=updates != 0)
        return dataclasses.replace(layout, columns=columns), rows
