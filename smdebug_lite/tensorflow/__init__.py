"""Recording a Keras or TensorFlow job.

hook = KerasHook("runs/a", include_collections=["weights", "gradients"])
model.fit(x, y, callbacks=[hook])
hook.close()
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

try:
    import keras as _keras  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("keras", "tensorflow"):
        raise
    raise ModuleNotFoundError(
        "smdebug_lite.tensorflow needs Keras: pip install tensorflow. Reading a run does not: "
        "use smdebug_lite.trials.",
        name=error.name,
    ) from None

from smdebug_lite.capture import hook as _base
from smdebug_lite.capture.lifetime import del_hook, set_hook
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.modes import ModeKeys as modes
from smdebug_lite.core.reduction_config import ReductionConfig
from smdebug_lite.core.save_config import SaveConfig, SaveConfigMode
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.tensorflow.collection import Collection, CollectionManager
from smdebug_lite.tensorflow.keras import KerasHook
from smdebug_lite.trials import create_trial

if TYPE_CHECKING:
    from smdebug_lite.tensorflow.session import EstimatorHook, SessionHook

Hook = KerasHook

__all__ = [
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "EstimatorHook",
    "Hook",
    "KerasHook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "SessionHook",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]


def __getattr__(name: str) -> Any:
    # Keras on another backend runs without TensorFlow, which the session hook imports.
    if name in ("SessionHook", "EstimatorHook"):
        from smdebug_lite.tensorflow.session import SessionHook

        return SessionHook
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_hook(
    hook_type: str | None = None,
    json_config_path: str | os.PathLike[str] | None = None,
    create_if_not_exists: bool = False,
) -> Any:
    """The latest hook; else, on request, one made from the JSON config; else None.

    `hook_type` is "keras" (the default), "session" or "estimator". Always None if the environment
    variable USE_SMDEBUG is false.
    """
    if hook_type not in (None, "keras", "session", "estimator"):
        raise SMDebugValueError(
            f"hook_type must be 'keras', 'session' or 'estimator', not {hook_type!r:.80}. "
            "Give a config's path as json_config_path."
        )
    kind = KerasHook if hook_type in (None, "keras") else __getattr__("SessionHook")
    return _base.get_hook(kind, json_config_path, create_if_not_exists)
