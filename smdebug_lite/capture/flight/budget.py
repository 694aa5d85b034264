"""How often the costlier vitals are measured.

Each probe is timed, and spaced out at a power of two so that its share of the job's time stays
within its part of the budget. Powers of two make ranks and runs sample the same steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

GRADIENTS, PARAMETERS, ACTIVATIONS = "gradients", "parameters", "activations"

# The floor: a probe that takes under _CHEAP_SECONDS runs at least this often in each doubling of
# the run's length, whatever the budget. Its cost fades as the run goes on.
_FLOOR = {GRADIENTS: 256, PARAMETERS: 16, ACTIVATIONS: 16}
_CHEAP_SECONDS = 0.03
# A job of slow steps needs no help with its first ones.
_SLOW_SECONDS, _SLOW_SPACING = 0.5, 8
# For a costlier one the floor is four times in each doubling, and no less than 16 steps apart.
_COSTLY_FLOOR, _COSTLY_SPACING = 4, 16

# Whenever the tables of layers have grown by this much, their rows are spaced twice as far apart.
THINNING_BYTES = 16 << 20


@dataclass(slots=True)
class _Probe:
    floor: int
    seconds: float | None = None
    spacing: int = 1
    warm: bool = False


class Budget:
    """`share` is the part of the job's time that the probes may take."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._probes = {name: _Probe(floor) for name, floor in _FLOOR.items()}
        self._step_seconds = 0.0
        self._steps = 0
        self._layer_bytes = 0
        self._least_spacing = 1

    def spacing(self, probe: str) -> int:
        """Every how many steps a probe runs at present."""
        return self._probes[probe].spacing

    def due(self, probe: str, step: int, turns: int = 1) -> bool:
        """Whether to run a probe. Where optimizers take `turns`, each of them is sampled."""
        return step % self._probes[probe].spacing < turns

    def spent(self, probe: str, seconds: float) -> None:
        """A probe took this long."""
        own = self._probes[probe]
        if not own.warm:  # The first run loads code and allocates.
            own.warm = True
            return
        # It falls at once and rises slowly: a hiccup says little about the next run.
        own.seconds = min(seconds, seconds if own.seconds is None else own.seconds * 1.25)
        self._space_out()

    def stored(self, nbytes: int) -> None:
        """A row of a table of layers takes this much disk."""
        self._layer_bytes += nbytes
        if self._layer_bytes >= THINNING_BYTES:
            self._layer_bytes = 0
            densest = min(self.spacing(PARAMETERS), self.spacing(ACTIVATIONS))
            self._least_spacing = 2 * max(self._least_spacing, densest)

    def step_took(self, seconds: float) -> None:
        """The job's own time for a step."""
        self._steps += 1
        # The first steps are slow, so the mean forgets quickly while there have been few.
        weight = 0.02 if self._steps > 150 else min(1.0, 3 / self._steps)
        self._step_seconds += weight * (seconds - self._step_seconds)
        if self._steps <= 16 or not self._steps % 16:
            self._space_out()

    def _space_out(self) -> None:
        left = self._share * self._step_seconds
        # The global gradient norm comes first. Each later probe gets a part of what is left.
        for name, part in ((GRADIENTS, 0.6), (PARAMETERS, 0.6), (ACTIVATIONS, 1.0)):
            probe = self._probes[name]
            if probe.seconds is None:
                continue
            spacing = _power_of_two(probe.seconds / max(left * part, 1e-12))
            if probe.seconds < _CHEAP_SECONDS:
                least = _SLOW_SPACING if self._step_seconds > _SLOW_SECONDS else 1
                spacing = min(spacing, _power_of_two(max(least, self._steps / probe.floor / 2)))
            else:
                floor = _power_of_two(self._steps / _COSTLY_FLOOR / 2)
                spacing = min(spacing, max(floor, _COSTLY_SPACING))
            probe.spacing = spacing if name == GRADIENTS else max(spacing, self._least_spacing)
            left -= min(probe.seconds / probe.spacing, left * part)


def _power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(min(max(at_least, 1), 1 << 30)))
