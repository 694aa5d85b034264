"""A job that needs no framework, and so starts at once.

python plain_job.py STEPS [nan=STEP] [hang=STEP] [pause=SECONDS] [out=FOLDER]
"""

import sys
import time

import numpy as np

from smdebug_lite import SaveConfig
from smdebug_lite.capture.hook import BaseHook, get_hook


class Hook(BaseHook):
    def next_step(self):
        self._session.begin_step()


def main():
    options = dict(argument.split("=") for argument in sys.argv[2:])
    if "out" in options:
        hook = Hook(options["out"], save_config=SaveConfig(save_interval=1))
    else:
        hook = get_hook(Hook, None, create=True)
    try:
        for step in range(int(sys.argv[1])):
            hook.next_step()
            spoilt = step >= int(options.get("nan", sys.maxsize))
            hook.save_tensor("gradient/w", np.full(3, np.nan if spoilt else 1.0), "gradients")
            hook.save_scalar("loss", 1 / (1 + step))
            time.sleep(600 if str(step) == options.get("hang") else float(options.get("pause", 0)))
    except Exception:
        print("swallowed")
    finally:
        print("last step", hook.step)


if __name__ == "__main__":
    main()
