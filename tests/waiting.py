import time


def wait_until(condition, seconds=120):
    """Returns what `condition` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not come about."
        time.sleep(0.05)
    return result
