"""A thread that reads the gauges at fixed times. It touches no file of ours, so a slow disk cannot
delay it; and a late sample does not move the later ones."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.log import logger
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.profiler import gauges
from smdebug_lite.profiler.gpus import Gpus
from smdebug_lite.profiler.local_ranks import Peer
from smdebug_lite.storage.system_file import Reading, Sample

# The kernel counts CPU time in ticks of 10 ms, so a share of less time than this means little.
_SHORTEST_US = 30_000


def next_sample_us(start_us: int, interval_us: int, last_us: int) -> int:
    """The first multiple of the interval after `start_us` that is not right after `last_us`."""
    return start_us + ((last_us + _SHORTEST_US - start_us) // interval_us + 1) * interval_us


class Sampler:
    """Hands a sample to `deliver` every `interval_ms`, from its own thread, until stopped.

    It covers the processes, cores and GPUs of `peers` too, the other ranks on this host.
    """

    def __init__(
        self, interval_ms: int, deliver: Callable[[Sample], None], peers: Sequence[Peer] = ()
    ) -> None:
        self.interval_ms, self.peers = interval_ms, peers
        self._deliver = deliver
        self._stopping = threading.Event()
        self._thread = HiddenThread("sampler", self._run)

    def stop(self, timeout_s: float) -> None:
        """End the thread. A job shorter than one interval gets its one sample now."""
        self._stopping.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        pids = [peer.pid for peer in self.peers]
        gpus = Gpus([peer.visible_gpus for peer in self.peers], pids)
        makers = _try(gauges.makers, pids)
        working = [gpus, *filter(None, map(_try, makers or ()))]
        start_us = last_us = now_us()
        stopping = False
        while not stopping:
            due_us = next_sample_us(start_us, self.interval_ms * 1000, last_us)
            stopping = self._stopping.wait(min((due_us - now_us()) / 1e6, threading.TIMEOUT_MAX))
            time_us = now_us()
            if stopping and (last_us > start_us or time_us - start_us < _SHORTEST_US):
                break
            readings: list[Reading] = []
            for gauge in working:
                readings += _try(gauge.read, (time_us - last_us) / 1e6) or ()
            last_us = time_us
            self._deliver((time_us, readings))
        gpus.close()


def _try(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception:  # Sandboxes lack or garble parts of /proc, each in its own way.
        logger.debug("A system reading is missing:", exc_info=True)
        return None
