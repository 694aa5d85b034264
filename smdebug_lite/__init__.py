"""A flight recorder for model training, with smdebug's API and files.

Record with `smdebug_lite.watch` or `smdebug_lite.pytorch.Hook`; read with
`smdebug_lite.trials.create_trial`.
"""

from smdebug_lite import aliases
from smdebug_lite.auto import watch
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.modes import ModeKeys as modes
from smdebug_lite.core.reduction_config import ReductionConfig
from smdebug_lite.core.save_config import SaveConfig, SaveConfigMode
from smdebug_lite.core.version import VERSION as __version__

aliases.install()

__all__ = [
    "CollectionKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "__version__",
    "modes",
    "watch",
]
