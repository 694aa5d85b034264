"""Recording a PyTorch job.

hook = Hook("runs/a", include_collections=["weights", "gradients"])
hook.register_module(model)
hook.register_loss(loss_module)
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "smdebug_lite.pytorch needs PyTorch: pip install torch. Reading a run does not: "
        "use smdebug_lite.trials.",
        name="torch",
    ) from None

from smdebug_lite import CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode, modes
from smdebug_lite.capture.lifetime import del_hook, set_hook
from smdebug_lite.pytorch.collection import Collection, CollectionManager
from smdebug_lite.pytorch.hook import Hook, get_hook
from smdebug_lite.trials import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]
