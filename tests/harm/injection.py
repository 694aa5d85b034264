"""Making the package's own code fail within a job, in one place after another.

An *entry* is a function of ours that the job or its framework calls. Each place is a function of
ours beneath an entry, together with that entry.
"""

import sys
from contextlib import contextmanager
from inspect import CO_GENERATOR
from pathlib import Path

import smdebug_lite

PACKAGE = str(Path(smdebug_lite.__file__).parent)
# What catches and reports a failure cannot be the place of one.
_CATCHERS = (f"{PACKAGE}/core/faults.py", f"{PACKAGE}/core/log.py")


class Injected(AttributeError):
    """As when another version of a framework lacks something."""


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


def _name(frame):
    code = frame.f_code
    return f"{code.co_filename[len(PACKAGE) + 1 :]}:{code.co_firstlineno} {code.co_name}"


def _place(frame):
    """(entry, function); the function is None for the entry's own frame."""
    entry = frame
    while _is_ours(entry.f_back):
        entry = entry.f_back
    return _name(entry), None if entry is frame else _name(frame)


@contextmanager
def _on_each_call(listener):
    def trace(frame, event, argument):
        code = frame.f_code
        closing = code.co_flags & CO_GENERATOR and frame.f_lineno != code.co_firstlineno
        if _is_ours(frame) and not closing and code.co_filename not in _CATCHERS:
            listener(_place(frame))

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def listing():
    """Gives a dict, whose keys become the places that this thread comes to."""
    places = {}
    with _on_each_call(places.setdefault):
        yield places


@contextmanager
def failing_at(place):
    """Raises `Injected` on first coming to a place. Gives a list, which then holds the place."""
    reached = []

    def listener(here):
        if here == place:
            reached.append(place)
            raise Injected(place)  # Python then takes the trace function off.

    with _on_each_call(listener):
        yield reached
