"""A run's profiler output as pandas tables, with smdebug's columns."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.profiler.readers import LocalAlgorithmMetricsReader, LocalSystemMetricsReader
from smdebug_lite.storage.trace_reader import whole_number

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["PandasFrame"]


def table(columns: Any) -> DataFrame:
    """A DataFrame, or an error that says how to get pandas."""
    try:
        import pandas
    except ImportError:
        raise SMDebugRuntimeError("Tables need pandas. Run: pip install pandas") from None
    return pandas.DataFrame(columns)


def _dates(times_us: Sequence[float]) -> list[str]:
    import numpy as np

    texts = np.datetime_as_string(np.array(times_us).round().astype("int64").astype("M8[us]"))
    return [text.replace(".", ":") for text in texts.tolist()]


class PandasFrame:
    """Tables of the profiler output in `path`.

    Dates are UTC. Columns ending in `_us` count from the start of the first system file, or from
    the Unix epoch if there is none. A missing step or byte count is -1.
    """

    def __init__(self, path: str | os.PathLike[str], use_in_memory_cache: bool = False) -> None:
        self._system = LocalSystemMetricsReader(path, use_in_memory_cache)
        self._framework = LocalAlgorithmMetricsReader(path, use_in_memory_cache)

    def get_all_system_metrics(self, selected_system_metrics: Collection[str] = ()) -> DataFrame:
        """A row for each reading; or only for those with these names."""
        return self._system_table(0, math.inf, selected_system_metrics)

    def get_all_framework_metrics(
        self, selected_framework_metrics: Collection[str] = ()
    ) -> DataFrame:
        """A row for each event; or only for those with these names or phases."""
        return self._framework_table(0, math.inf, selected_framework_metrics)

    def get_profiler_data_by_time(
        self, start_time_us: float, end_time_us: float
    ) -> tuple[DataFrame, DataFrame]:
        """The system and framework tables between two times in Unix microseconds."""
        return (
            self._system_table(start_time_us, end_time_us, ()),
            self._framework_table(start_time_us, end_time_us, ()),
        )

    def get_profiler_data_by_step(
        self, start_step: int, end_step: int, *, mode: ModeKeys | None = None
    ) -> tuple[DataFrame, DataFrame]:
        """Both tables from the start of one step to the end of another; by default of training."""
        times = self._framework.get_time_range_of_steps(start_step, end_step + 1, mode)
        return self.get_profiler_data_by_time(*times)

    def _since_origin(self, times_us: Sequence[float]) -> list[int]:
        self._system.refresh_event_file_list()
        origin_us = self._system.get_timestamp_of_first_available_file()
        return [round(time_us) - origin_us for time_us in times_us]

    def _system_table(self, start_us: float, end_us: float, names: Collection[str]) -> DataFrame:
        rows = [
            e for e in self._system.get_events(start_us, end_us) if not names or e.name in names
        ]
        times_us = [row.timestamp * 1e6 for row in rows]
        return table(
            {
                "timestamp": _dates(times_us),
                "timestamp_us": self._since_origin(times_us),
                "value": [row.value for row in rows],
                "system_metric": [row.name for row in rows],
                "dimension": [row.dimension for row in rows],
                "nodeID": [row.node_id for row in rows],
                "type": [row.type for row in rows],
            }
        )

    def _framework_table(self, start_us: float, end_us: float, names: Collection[str]) -> DataFrame:
        rows = self._framework.get_events(start_us, end_us)
        rows = [e for e in rows if not names or e.event_name in names or e.event_phase in names]
        starts_us, ends_us = [row.start_time for row in rows], [row.end_time for row in rows]
        return table(
            {
                "start_time": _dates(starts_us),
                "end_time": _dates(ends_us),
                "start_time_us": self._since_origin(starts_us),
                "end_time_us": self._since_origin(ends_us),
                "tid": [row.tid for row in rows],
                "pid": [row.pid for row in rows],
                "framework_metric": [row.event_name for row in rows],
                "step": [_whole(row.event_args.get("step_num")) for row in rows],
                "bytes": [_whole(row.event_args.get("bytes")) for row in rows],
                "process": [row.event_phase for row in rows],
                "nodeID": [row.node_id for row in rows],
            }
        )


def _whole(value: object) -> int:
    return -1 if (number := whole_number(value)) is None else number
