"""The sign that something has happened which a quiet step does not look for.

An edit of a schedule, a new layer, a finding and a request to stop all call `note`, from any
thread. A step compares `latest` with the one that it saw last, and reads it before it acts on it.
"""

latest = object()


def note() -> None:
    """Have every session look at all things on its next step."""
    global latest
    latest = object()
