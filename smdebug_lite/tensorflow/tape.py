"""A GradientTape that tells the hook what it does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smdebug_lite.core.clock import now_us
from smdebug_lite.tensorflow.internals import unconverted


class WrappedTape:
    """Behaves as the tape does. Neither the tape nor its class is changed."""

    def __init__(
        self,
        tape: Any,
        on_enter: Callable[[], None],
        on_exit: Callable[[int], None],
        on_gradient: Callable[[Any, Any, Any, int], None],
    ) -> None:
        self._wrapped = tape
        self._on_enter, self._on_exit, self._on_gradient = on_enter, on_exit, on_gradient
        self._entered_us = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._wrapped.__class__  # For `isinstance(tape, tf.GradientTape)`.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_wrapped"], name)

    @unconverted
    def __enter__(self) -> WrappedTape:
        self._on_enter()
        self._entered_us = now_us()
        try:
            self._wrapped.__enter__()
        except BaseException:
            self._on_exit(self._entered_us)
            raise
        return self

    @unconverted
    def __exit__(self, *exception: Any) -> None:
        try:
            self._wrapped.__exit__(*exception)
        finally:
            self._on_exit(self._entered_us)

    @unconverted
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """The tape's own gradients."""
        start_us = now_us()
        gradients = self._wrapped.gradient(target, sources, *args, **kwargs)
        self._on_gradient(target, sources, gradients, start_us)
        return gradients
