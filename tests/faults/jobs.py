"""The PyTorch jobs that the faults happen to."""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import torch

import smdebug_lite
import smdebug_lite.auto.watching
import smdebug_lite.pytorch as smd
import smdebug_lite.pytorch.hook
import smdebug_lite.pytorch.watching.update_steps
from smdebug_lite.auto import live_output
from smdebug_lite.storage import background
from smdebug_lite.storage.proto import event_class
from tests.faults.truth import digest, say

PACKAGE = os.path.dirname(smdebug_lite.__file__)

# What every job would import for itself.
torch.optim.SGD([torch.zeros(1)]).step()
event_class()
live_output.PATIENCE_SECONDS = 180


class Training:
    """`how` is "hook", "watch" or "bare". One weight is large enough for the writer's ring."""

    def __init__(self, how, seed=0, **options):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(128, 160), torch.nn.Dropout(0.1), torch.nn.Linear(160, 1)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        options |= {
            "save_config": smd.SaveConfig(save_interval=1),
            "include_collections": ["weights", "gradients"],
        }
        self.hook = None
        say(starting=True)
        if how == "watch":
            self.hook = smdebug_lite.watch(self.model, "disk/run", **options)
        elif how == "hook":
            self.hook = smd.Hook("disk/run", **options)
            self.hook.register_module(self.model)
        say(started=True)

    def step(self):
        self.optimizer.zero_grad()
        weights = {f"Sequential_{n}.weight": self.model[n].weight for n in (0, 2)}
        tensors = {name: digest(weight.detach()) for name, weight in weights.items()}
        self.model(torch.randn(4, 128)).square().mean().backward()
        tensors |= {f"gradient/{name}": digest(weight.grad) for name, weight in weights.items()}
        number = self.hook.step if self.hook else None
        say(tensors=[number, tensors])
        self.optimizer.step()
        if self.hook:
            self.hook.save_scalar("step", number)
        say(done=number)

    def steps(self, count=None):
        for _ in itertools.islice(itertools.count(), count):
            self.step()

    def end(self):
        say(closing=True)
        if self.hook:
            self.hook.close()
        say(weights=[digest(p.detach()) for p in self.model.parameters()])


def train(how, steps=None, pause=0, **options):
    training = Training(how, **options)
    for _ in itertools.islice(itertools.count(), steps):
        training.step()
        time.sleep(pause)
    training.end()


# Signals.


def stuck(how, where):
    """Five steps, and then a call that does not return."""
    if where == "thread":
        made = []
        maker = threading.Thread(target=lambda: made.append(Training(how)))
        maker.start()
        maker.join()
    training = made[0] if where == "thread" else Training(how)
    training.steps(5)
    if where == "collective":
        store = torch.distributed.FileStore("meeting", 2)
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=2)
    if where == "disk":
        _shim("slowdown").value = -1
        training.steps(1)
    say(stuck=True)
    if where == "collective":
        torch.distributed.barrier()
    # Taking a mutex twice is a wait that no signal ends.
    libc, mutex = ctypes.CDLL(None), ctypes.c_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def absent_peer():
    store = torch.distributed.FileStore("meeting", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=1, world_size=2)
    time.sleep(600)


def _terminate_self(handled):
    os.kill(os.getpid(), signal.SIGTERM)
    while not handled():
        time.sleep(0.01)


def own_handler(when):
    """As for a preemption: it notes the signal, calls the handler before it, and goes on."""
    heard = []

    def install():
        before = signal.getsignal(signal.SIGTERM)
        say(found=repr(before))
        signal.signal(signal.SIGTERM, lambda *a: (heard.append(1), callable(before) and before(*a)))

    if when == "before":
        install()
    training = Training("hook")
    if when == "after":
        install()
    for round_ in (1, 2):  # The second comes once the hook is closed.
        training.steps(3 * (round_ == 1))
        _terminate_self(lambda: len(heard) == round_)  # noqa: B023
        time.sleep(0.4)
        training.steps(3 * (round_ == 1))
        training.hook.close()
    training.end()


def dumps_stacks(chain):
    training = Training("hook")
    faulthandler.register(signal.SIGTERM, chain=chain)
    training.steps(3)
    training.hook.close()
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600 if chain else 0.4)


def is_caught():
    with open("/proc/self/status") as status:
        (mask,) = (line.split()[1] for line in status if line.startswith("SigCgt"))
    return bool(int(mask, 16) >> signal.SIGTERM - 1 & 1)


def handler_for_a_while():
    """As Lightning has one during `fit`."""
    training = Training("hook")
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
    while not is_caught():
        time.sleep(0.01)
    training.steps(5)
    _terminate_self(lambda: False)


def terminates_children():
    training = Training("hook")
    training.steps(2)
    statuses = []
    for _ in range(10):
        if not (pid := os.fork()):
            ctypes.PyDLL(None).sleep(60)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    (worker,) = batches._workers
    worker.terminate()
    worker.join()
    say(children=statuses, worker=worker.exitcode)
    say(caught=is_caught())
    training.end()
    say(caught=is_caught())


def with_workers(how):
    training = Training(how)
    for _ in torch.utils.data.DataLoader(range(10**6), num_workers=1):
        training.step()


@contextlib.contextmanager
def _ctrl_c_at(point):
    """KeyboardInterrupt, so many points into the package's code. Yields how many are left.

    A point is where Python looks for signals: as a function begins, and as one in C has returned.
    """
    left = [point]

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            left[0] -= 1
            if not left[0]:
                say(interrupted=f"{frame.f_code.co_filename}:{frame.f_lineno}")
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield left
    finally:
        sys.setprofile(None)


def interrupted_everywhere(how, seed, cases):
    """A run in a folder for each case. Ctrl-C lands in its third step or its `close`."""
    smdebug_lite.auto.live_findings.Sidecar = lambda *arguments: None  # It would take 0.5 s a case.
    chance, points = random.Random(seed), {}
    for case in range(-2, cases):
        os.makedirs(f"case{case}")
        os.chdir(f"case{case}")
        say(case=case)
        training, in_close = Training(how), case % 2
        training.steps(2)
        # The first two cases only count the points.
        point = chance.randint(1, points[in_close]) if case >= 0 else 0
        with contextlib.suppress(KeyboardInterrupt), _ctrl_c_at(point) as left:
            training.hook.close() if in_close else training.step()
        points.setdefault(in_close, -left[0])
        if not in_close and case % 4:  # As in a notebook, whose cell is run again.
            training.steps(2)
        training.hook.close()  # As Python's exit does.
        os.chdir("..")


# Disks and clocks.


def _shim(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)


def _mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def _fill_disk(spare):
    with open("disk/filler", "wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(max(file.tell() - spare, 0))


def suffer(how, fault, steps, begins, ends, seed):
    """The fault lasts from step `begins` to step `ends`, which may never come."""
    chance, mounted = random.Random(seed), fault in ("full", "read-only")
    os.mkdir("disk")
    if mounted:
        _mount("-t", "tmpfs", "-o", "size=16m", "tmpfs", "disk")
    if fault == "hung":
        background.PATIENCE_SECONDS = 0.5
    training = Training(how, export_tensorboard=True, max_buffer_bytes=1 << 20)
    for step in range(steps):
        if step == begins:
            if fault != "deleted" or seed % 2:  # Else the writer is at work during the deletion.
                training.hook.flush()
            _begin(fault, chance)
        if step == ends:
            if fault != "hung":
                training.hook.flush()
            _end(fault, training.hook)
        training.step()
    training.end()
    if fault == "slow":
        say(slowed=_shim("slowed_writes").value)
    shutil.copytree("disk/run", "run")  # Nobody else sees a mount.
    for target in ["disk/run"] * os.path.ismount("disk/run") + ["disk"] * mounted:
        subprocess.run(["umount", "--lazy", target], check=True)


def _begin(fault, chance):
    if fault == "full":
        _fill_disk(spare=chance.choice([0, 5_000, 100_000, 400_000]))
    elif fault == "read-only":
        _mount("--bind", "-o", "ro", "disk/run", "disk/run")
    elif fault == "deleted":
        shutil.rmtree("disk/run", ignore_errors=True)
    elif fault == "clock":
        _shim("clock_offset_seconds").value = chance.choice([-1, 1]) * chance.randint(10**4, 10**8)
        say(offset=_shim("clock_offset_seconds").value, now=time.time())
    else:
        _shim("slowdown").value = {"slow": 100, "hung": -1}[fault]


def _end(fault, hook):
    if fault == "full":
        os.remove("disk/filler")
    elif fault == "read-only":
        subprocess.run(["umount", "--lazy", "disk/run"], check=True)
    elif fault == "clock":
        _shim("clock_offset_seconds").value *= -1
    elif fault == "hung":
        _shim("slowdown").value = 1
        background.PATIENCE_SECONDS = 30
        while hook._session.recorder._background.stalled:
            time.sleep(0.01)
