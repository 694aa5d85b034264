"""Writing runs with the real storage layer, one step at a time, so that a test can look between."""

import numpy as np

from smdebug_lite import modes
from smdebug_lite.core.collection import CollectionManager
from smdebug_lite.core.records import Scalar, StepId
from smdebug_lite.storage import layout
from smdebug_lite.storage.run_folder import begin_attempt, end_attempt
from smdebug_lite.storage.series import SeriesWriter
from smdebug_lite.storage.step_file import StepFile
from smdebug_lite.storage.store import LocalStore

START_US = 1_700_000_000_000_000


class Worker:
    """One worker of a job. Step n begins n seconds after START_US."""

    def __init__(self, folder, rank=0, of=1, resume=False):
        self.name, self.of = f"worker_{rank}", of
        self.store = LocalStore(str(folder))
        self.attempt = begin_attempt(self.store, self.name, alone=of == 1, resume=resume)
        self.series = SeriesWriter(self.store, self.attempt.number, self.name)
        self.collections = CollectionManager()
        self.collections.set_num_workers(of)
        self.collect("weights", "weight")

    def collect(self, collection, pattern=(), names=()):
        self.collections.get(collection).include(pattern)
        self.collections.get(collection).tensor_names.update(names)
        self.store.put(layout.collections_file(self.name), self.collections.to_json().encode())

    def step(self, step, tensors=None, mode=modes.GLOBAL, mode_step=None, **index_fields):
        """By default it saves `weight`, filled with the step's number."""
        at = StepId(step, mode, step if mode_step is None else mode_step)
        file = StepFile(self.store, self.name, at, START_US + step * 10**6)
        for name, value in ({"weight": [step] * 3} if tensors is None else tensors).items():
            file.add(name, np.asarray(value))
        for key, value in index_fields.items():
            setattr(file.index, key, value)
        assert file.publish()

    def scalar(self, name, value, step, mode=modes.GLOBAL, mode_step=None):
        at = StepId(step, mode, step if mode_step is None else mode_step)
        self.series.add(Scalar(name, np.asarray(value)[()], at, START_US + step * 10**6))
        self.series.flush()

    def close(self):
        end_attempt(self.store, self.attempt, self.of)


def flip(path, position, mask=0x10):
    data = bytearray(path.read_bytes())
    data[position] ^= mask
    path.write_bytes(data)
