"""What to keep of a tensor: its value, its shape, or a few numbers that sum it up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from smdebug_lite.core.json_value import JsonValue
from smdebug_lite.core.values import closest, to_bool, to_list
from smdebug_lite.exceptions import SMDebugValueError

ALLOWED_REDUCTIONS = ("min", "max", "mean", "std", "variance", "sum", "prod")
ALLOWED_NORMS = ("l1", "l2")

# An operation's name, and whether it applies to absolute values.
Reduction = tuple[str, bool]

# How the JSON files spell each reduction, and the argument that it belongs to.
_SPELLINGS = {
    **{op: ("reductions", op) for op in ALLOWED_REDUCTIONS},
    **{f"{op}_norm": ("norms", op) for op in ALLOWED_NORMS},
    **{f"abs_{op}": ("abs_reductions", op) for op in ALLOWED_REDUCTIONS},
    **{f"abs_{op}_norm": ("abs_norms", op) for op in ALLOWED_NORMS},
}


def checked_names(argument: str, names: object, allowed: Iterable[str]) -> list[str]:
    """Return `names` as a list in lower case, or raise if one of them is not allowed."""
    listed = [str(name).lower() for name in to_list(argument, names)]
    for name in listed:
        if name not in allowed:
            raise SMDebugValueError(
                f"Unknown reduction {name!r:.80} in {argument}.{closest(name, allowed, limit=1)} "
                f"Choose from {', '.join(allowed)}."
            )
    return listed


class ReductionConfig(JsonValue):
    """Reductions to save in place of a tensor or, with `save_raw_tensor`, beside it.

    `std` and `variance` are those of the population, and norms treat the tensor as flat. A config
    that asks for nothing at all saves raw values.
    """

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = checked_names("reductions", reductions, ALLOWED_REDUCTIONS)
        self.abs_reductions = checked_names("abs_reductions", abs_reductions, ALLOWED_REDUCTIONS)
        self.norms = checked_names("norms", norms, ALLOWED_NORMS)
        self.abs_norms = checked_names("abs_norms", abs_norms, ALLOWED_NORMS)
        self.save_raw_tensor = to_bool("save_raw_tensor", save_raw_tensor)
        self.save_shape = to_bool("save_shape", save_shape)

    def operations(self) -> list[Reduction]:
        """Every reduction asked for."""
        plain = [(op, False) for op in self.reductions + self.norms]
        return plain + [(op, True) for op in self.abs_reductions + self.abs_norms]

    def to_json_dict(self) -> dict[str, Any]:
        spelt = (
            f"{'abs_' * absolute}{op}{'_norm' * (op in ALLOWED_NORMS)}"
            for op, absolute in self.operations()
        )
        return {
            "save_raw_tensor": self.save_raw_tensor,
            "reductions": ",".join(spelt),
            "save_shape": self.save_shape,
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any] | None) -> ReductionConfig | None:
        if params is None:
            return None
        arguments: dict[str, Any] = {}
        for spelling in checked_names("reductions", params.get("reductions"), _SPELLINGS):
            argument, op = _SPELLINGS[spelling]
            arguments.setdefault(argument, []).append(op)
        return cls(
            save_raw_tensor=params.get("save_raw_tensor", False),
            save_shape=params.get("save_shape", False),
            **arguments,
        )
