"""Under `run`, a script meets the Python that it would meet alone."""

import os
import signal

import pytest

from smdebug_lite.cli import main
from tests.auto import jobs
from tests.scripts import ROOT

INTROSPECTION = """
import atexit, os, sys
import sitecustomize

print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags)
print(sitecustomize.OWN, repr(sys.stdin.read()), os.read(int(os.environ["EXTRA"]), 9))
print(sorted({"numpy", "smdebug_lite", "torch"} & set(sys.modules)))
atexit.register(print, "at exit")
raise KeyError("the script's own")
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_script_cannot_tell_the_difference(target, tmp_path):
    jobs.write_script(tmp_path, INTROSPECTION)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWN = 'the site has its own'")
    arguments = [*target, "--help", "--out", "a b", "--", "-m", "--json"]
    results = []
    for start in (jobs.start_python, jobs.start_run):
        extra, writer = os.pipe()
        os.write(writer, b"inherited")
        env = {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}", "EXTRA": str(extra)}
        results.append(jobs.finish(start(tmp_path, *arguments, env=env, pass_fds=[extra]), "typed"))
        os.close(extra), os.close(writer)
    (code, out, err), under_run = results
    assert "the site has its own 'typed' b'inherited'" in out
    assert under_run[:2] == (code, out)
    assert under_run[2].partition("put it first.\n")[2].startswith(err)
    verdict = under_run[2].removeprefix(err)
    assert "exit status 1" in verdict
    assert "No training step was seen" in verdict
    assert jobs.runs_in(tmp_path) == []


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        ("raise SystemExit(7)", 7, "exit status 7"),
        ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV, "ended by SIGSEGV"),
    ],
)
def test_the_scripts_end_is_the_commands(source, code, said, tmp_path):
    jobs.write_script(tmp_path, source)
    status, _, err = jobs.finish(jobs.start_run(tmp_path, "train.py"))
    assert status == code
    assert said in err


def test_each_signal_arrives_once_whether_sent_to_the_group_or_the_command(tmp_path):
    source = """
        import signal
        numbers = [signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while True:
            print(signal.Signals(signal.sigwait(numbers)).name, flush=True)
    """
    jobs.write_script(tmp_path, source)
    process = jobs.start_run(tmp_path, "train.py")
    assert process.stdout.readline() == "ready\n"
    # A terminal sends Ctrl-C to the group. A doubled one would come before the signal after it.
    sent = [
        (os.killpg, "SIGINT"),
        (os.kill, "SIGUSR1"),
        (os.kill, "SIGINT"),
        (os.killpg, "SIGUSR1"),
        (os.kill, "SIGUSR2"),
    ]
    heard = []
    for send, name in sent:
        send(process.pid, getattr(signal, name))
        heard.append(process.stdout.readline().strip())
    process.terminate()
    code, rest, err = jobs.finish(process)
    assert (heard, rest) == ([name for _, name in sent], "")
    assert code == -signal.SIGTERM
    assert "ended by SIGTERM" in err


def test_smdebug_is_this_package_also_in_a_spawned_worker(tmp_path):
    source = """
        import multiprocessing
        import smdebug.core.modes, smdebug_lite
        from smdebug.analysis.utils import no_refresh

        def same():
            import smdebug.trials, smdebug_lite.trials
            ours = smdebug is smdebug_lite and no_refresh is smdebug_lite.trials.no_refresh
            return ours, smdebug.trials.__spec__.name, smdebug.core.modes.ModeKeys.EVAL

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                expected = True, "smdebug_lite.trials", smdebug_lite.modes.EVAL
                print(same() == expected, pool.apply(same) == expected)
            try:
                import smdebug.mxnet
            except ModuleNotFoundError as error:
                print(error.name)
    """
    jobs.write_script(tmp_path, source)
    code, out, err = jobs.finish(jobs.start_run(tmp_path, "train.py"))
    assert (code, out) == (0, "True True\nsmdebug.mxnet\n"), err


def test_an_option_of_ours_after_the_script_is_pointed_out(tmp_path):
    jobs.write_script(tmp_path, "import sys; print(*sys.argv[1:])")
    arguments = ["--out", "run", "train.py", "--out", "own", "--stop-on=any"]
    code, out, err = jobs.finish(jobs.start_run(tmp_path, *arguments))
    assert (code, out) == (0, "--out own --stop-on=any\n")
    assert "--stop-on goes to the script" in err and "--out goes" not in err


def test_a_framework_that_cannot_be_patched_costs_a_warning(tmp_path):
    (tmp_path / "torch.py").write_text("lit = True")
    jobs.write_script(tmp_path, "import torch; print(torch.lit, type(torch.__loader__).__name__)")
    code, out, err = jobs.finish(jobs.start_run(tmp_path, "train.py"))
    assert (code, out) == (0, "True SourceFileLoader\n")
    assert "Training goes on" in err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["trian.py"], "There is no script 'trian.py'"),
        (["python", "train.py"], "Leave `python` out"),
        (["--stop-on", "NonFinite", "train.py", "--json"], "Closest: 'NonFiniteOrigin'"),
        (["--stop-on", "nan", "train.py"], "NonFiniteOrigin, "),
        (["--resume", "train.py"], "--resume needs --out"),
        (["--out", "used", "train.py"], "already holds a run"),
        (["--out", "train.py/run", "train.py"], "Cannot write to --out"),
    ],
)
def test_a_wrong_argument_is_named_before_the_script_starts(arguments, expected, tmp_path, capfd):
    jobs.write_script(tmp_path, "print('started')")
    (tmp_path / "used" / "attempts").mkdir(parents=True)
    assert main(["run", *arguments]) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert expected in err
