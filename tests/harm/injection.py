"""Making the package's own code fail within a job, in one place after another.

An *entry* is a function of ours that the job or its framework calls. A *place* is an entry with a
function of ours beneath it. The job's own step may run beneath an entry too, so some functions
only pass it on: they call nothing of a framework's, and are no places.
"""

import sys
from contextlib import contextmanager
from inspect import CO_GENERATOR
from pathlib import Path

import smdebug_lite

PACKAGE = str(Path(smdebug_lite.__file__).parent)
# What catches and reports a failure cannot be the place of one. Nor can the clock, or a formula.
_NO_PLACES = (
    "core/faults.py:",
    "core/log.py:",
    "core/clock.py:",
    "pytorch/module_hooks.py:wrapper",
)


class Injected(AttributeError):
    """As when another version of a framework lacks something."""


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


def _name(frame):
    return f"{frame.f_code.co_filename[len(PACKAGE) + 1 :]}:{frame.f_code.co_name}"


@contextmanager
def _on_each_call(listener, passages):
    def is_place(name):
        return not (name.startswith(_NO_PLACES) or name in passages or ":<" in name)

    def trace(frame, event, argument):
        code = frame.f_code
        resumed = code.co_flags & CO_GENERATOR and frame.f_lineno != code.co_firstlineno
        if _is_ours(frame) and _is_ours(frame.f_back) and not resumed and is_place(_name(frame)):
            chain = [_name(frame)]
            while _is_ours(frame := frame.f_back):
                chain.append(_name(frame))
            listener((chain[-1], chain[0]), not any(map(is_place, chain[1:-1])))

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def listing(passages):
    """Gives a dict: for each place that this thread comes to, whether it is right at its entry."""
    places = {}
    with _on_each_call(places.setdefault, passages):
        yield places


@contextmanager
def failing_at(place, passages):
    """Raises `Injected` on first coming to a place. Gives a list, which then holds the place."""
    reached = []

    def listener(here, is_first):
        if here == place:
            reached.append(place)
            raise Injected(place)  # Python then takes the trace function off.

    with _on_each_call(listener, passages):
        yield reached
