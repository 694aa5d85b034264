"""The smallest adapter there can be: steps of NumPy arrays, with no framework."""

from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.core.collection import CollectionManager
from smdebug_lite.trials import create_trial


class Collections(CollectionManager):
    built_in = {"weights": ("^w",), "gradients": ("^g",), "losses": ("^loss",), "default": ()}  # noqa: RUF012


class ToyHook(BaseHook):
    _manager_class = Collections

    def run(self, steps=1, **tensors):
        for _ in range(steps):
            self._session.begin_step()
            step = self._session.current
            for name, value in tensors.items():
                if step and (keep := step.plan[name]):
                    self._session.recorder.save(step, keep, value)
            self._faults.raise_if_strict()

    def finish(self):
        self.close()
        return create_trial(self.out_dir)
