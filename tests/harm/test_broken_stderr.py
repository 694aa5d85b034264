"""Standard error that takes nothing: the job ends as it would without our lines."""

import contextlib
import os

import pytest

from tests.auto import jobs

HOOKED = """
    import signal, sys
    from tests.capture.toy_hook import ToyHook

    class Tee:
        write, flush = sys.stderr and (sys.stderr.write, sys.stderr.flush) or (len, int)

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if "wrapped" in sys.argv:
        sys.stderr = Tee()
    ToyHook("run").run(2, loss=1.0)
    print("trained")
"""
BUFFERED = {"PYTHONUNBUFFERED": ""}


@pytest.fixture(params=["full disk", "no reader", "full pipe", "closed"])
def broken(request):
    """Popen's options."""
    reader, writer = os.pipe()
    with open(reader) as reading, open(writer, "w"), open("/dev/full", "w") as full:
        if request.param == "no reader":
            reading.close()
        if request.param == "full pipe":
            os.set_blocking(writer, False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(writer, bytes(4096))
            os.set_blocking(writer, True)
        closed = {"preexec_fn": lambda: os.close(2)}
        yield {"full disk": {"stderr": full}, "closed": closed}.get(
            request.param, {"stderr": writer}
        )


def ending(start, folder, *arguments, **options):
    return jobs.finish(start(folder, "train.py", *arguments, env=BUFFERED, **options))[:2]


def test_under_run(broken, tmp_path):
    jobs.write_script(tmp_path, "print('trained')")
    assert ending(jobs.start_run, tmp_path, **broken) == (0, "trained\n")


def test_under_a_hook(broken, tmp_path):
    jobs.write_script(tmp_path, HOOKED)
    assert ending(jobs.start_python, tmp_path, **broken) == (0, "trained\n")


@pytest.mark.parametrize("broken", ["full disk", "no reader"], indirect=True)
def test_behind_a_stream_of_the_scripts_own(broken, tmp_path):
    jobs.write_script(tmp_path, HOOKED)
    assert ending(jobs.start_python, tmp_path, "wrapped", **broken) == (0, "trained\n")


@pytest.mark.parametrize("broken", ["full disk"], indirect=True)
def test_under_watch(broken, tmp_path):
    source = """
        import smdebug_lite
        smdebug_lite.watch(model := network())
        train(model, 5, nan_at=3)
        print("trained")
    """
    jobs.write_script(tmp_path, jobs.TRAINING, source)
    assert ending(jobs.start_python, tmp_path, **broken) == (0, "trained\n")
