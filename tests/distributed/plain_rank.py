"""A rank with no framework, which starts at once. The ranks keep in step through small files.

python plain_rank.py STEPS [out=FOLDER] [resume=1] [hang=RANK] [deaf=RANK] [late=RANK]
    [saves=RANK] [saves_at_end=RANK]
"""

import os
import sys
import time
from pathlib import Path

from smdebug_lite import SaveConfig
from smdebug_lite.auto.folders import job_folder
from smdebug_lite.capture import stopping
from smdebug_lite.capture.settings import Worker
from tests.capture.toy_hook import ToyHook

options = dict(argument.split("=") for argument in sys.argv[2:])
worker = Worker.from_environment()


def is_me(option):
    return options.get(option) == str(worker.rank)


def collective(step):
    """Ends only once every rank has begun this step."""
    folder = Path(f"met_{os.environ['MASTER_PORT']}")
    folder.mkdir(exist_ok=True)
    (folder / f"{step}_{worker.rank}").touch()
    while not all((folder / f"{step}_{rank}").exists() for rank in range(worker.world_size)):
        time.sleep(0.002)


def save_checkpoint():
    time.sleep(4)
    Path("checkpoint").touch()


stopping.POLL_SECONDS = 2.5 if is_me("late") else 0.05
stopping._NOTICE_SECONDS = 0.05
hook = ToyHook(
    options.get("out") or job_folder("train.py", worker),
    save_config=SaveConfig(save_interval=1),
    resume=options.get("resume", False),
    dry_run=is_me("deaf"),
)
try:
    for step in range(int(sys.argv[1])):
        hook.run(loss=float(step))
        time.sleep(600 if is_me("hang") and step == 3 else 0.01)
        if is_me("saves") and step == 3:
            save_checkpoint()
        collective(step)
finally:
    if is_me("saves_at_end"):
        save_checkpoint()
    print(hook.step)
