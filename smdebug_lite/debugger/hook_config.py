"""What the hook saves, and where."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from smdebug_lite.exceptions import SMDebugTypeError


def _given(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


@dataclass(eq=False)
class CollectionConfig:
    """A collection to save, with the parameters that the hook's JSON config takes for one."""

    name: str
    parameters: dict[str, Any] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CollectionConfig):
            raise SMDebugTypeError(f"A CollectionConfig cannot be compared with {other!r:.80}.")
        return (self.name, self.parameters) == (other.name, other.parameters)

    def __hash__(self) -> int:
        return hash((self.name, frozenset(self.parameters or ())))

    def _to_request_dict(self) -> dict[str, Any]:
        return {"CollectionName": self.name, **_given(CollectionParameters=self.parameters)}


@dataclass(eq=False)
class DebuggerHookConfig:
    """The hook's JSON config, as an object."""

    s3_output_path: str | None = None
    container_local_output_path: str | None = None
    hook_parameters: dict[str, Any] | None = None
    collection_configs: list[CollectionConfig] | None = None

    def _to_request_dict(self) -> dict[str, Any]:
        configs = self.collection_configs
        listed = None if configs is None else [config._to_request_dict() for config in configs]
        return {"S3OutputPath": self.s3_output_path} | _given(
            LocalPath=self.container_local_output_path,
            HookParameters=self.hook_parameters,
            CollectionConfigurations=listed,
        )


@dataclass(eq=False)
class TensorBoardOutputConfig:
    """Switches the export to TensorBoard on."""

    s3_output_path: str | None
    container_local_output_path: str | None = None

    def _to_request_dict(self) -> dict[str, Any]:
        local = _given(LocalPath=self.container_local_output_path)
        return {"S3OutputPath": self.s3_output_path, **local}
