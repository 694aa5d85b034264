"""Having a step traced once more than the job would have, without its noticing."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_PREAMBLES = ("Graph execution error", "Detected at node", "Exception encountered", "in user code")


def trace(function: Any, data: Any) -> None:
    """Have one of Keras' step functions traced for this data, without running it."""
    tf = sys.modules["tensorflow"]

    def call(argument: Any) -> None:
        function(argument)

    tf.function(call, autograph=False).get_concrete_function(data)


def trace_on_iterator(function: Any, iterator: Any) -> None:
    """Keras 3 ends such a call with an `if` on a tensor. The step is traced by then."""

    def call(argument: Any) -> None:
        with contextlib.suppress(sys.modules["tensorflow"].errors.OperatorNotAllowedInGraphError):
            function(argument)

    trace(call, iterator)


def random_state() -> tuple[Any, Any]:
    """That of Python and of NumPy, from which a step may draw as it is traced."""
    return random.getstate(), np.random.get_state()


@contextlib.contextmanager
def drawing_aside(start: tuple[Any, Any] | None = None) -> Iterator[None]:
    """What the block draws, from this `random_state` if one is given, is not used up."""
    before = random_state()
    try:
        _restore(start or before)
        yield
    finally:
        _restore(before)


def in_a_line(error: Exception) -> str:
    """TensorFlow's messages hold whole tracebacks, which are indented, before the cause."""
    lines = [line for line in str(error).splitlines() if line[:1].strip()]
    causes = [line for line in lines if not line.startswith(_PREAMBLES)] or [""]
    return f"{type(error).__name__}: {causes[0]:.300}"


def _restore(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
