"""A set of collections, as a hook holds them and as the collections file lists them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from smdebug_lite.core import changes
from smdebug_lite.core.collection import Collection
from smdebug_lite.core.json_value import JsonValue
from smdebug_lite.core.values import closest, to_int
from smdebug_lite.exceptions import SMDebugValueError

# Where the collections files lie within a run.
COLLECTIONS_FOLDER = "collections/000000000"


class CollectionManager(JsonValue):
    """Collections by name. A framework's subclass names its own kind and its built-in ones."""

    collection_class: type[Collection] = Collection
    built_in: Mapping[str, tuple[str, ...]] = {}

    def __init__(
        self, collections: Mapping[str, Collection] | None = None, create_default: bool = True
    ) -> None:
        self.collections: dict[str, Collection] = {}
        self._num_workers = 1
        if create_default:
            for name, patterns in self.built_in.items():
                self.get(name).include(patterns)
        self.collections.update(collections or {})

    def create_collection(self, name: str) -> None:
        """Add an empty collection, unless one of this name exists."""
        if name not in self.collections:
            self.collections[name] = self.collection_class(name)

    def add(self, arg: str | Collection) -> None:
        """Add a collection, in place of any of its name; or an empty one by name."""
        if isinstance(arg, Collection):
            self.collections[arg.name] = arg
            changes.note()
        else:
            self.create_collection(arg)

    def get(self, name: str, create: bool = True) -> Collection:
        """The collection of this name, made if need be."""
        if create:
            self.create_collection(name)
        elif name not in self.collections:
            raise SMDebugValueError(f"No collection {name!r}.{closest(name, self.collections)}")
        return self.collections[name]

    def get_collections(self) -> dict[str, Collection]:
        """All collections, by name."""
        return self.collections

    def get_num_workers(self) -> int:
        """How many workers write to the run."""
        return self._num_workers

    def set_num_workers(self, num_workers: int) -> None:
        """Set how many workers write to the run."""
        self._num_workers = to_int("num_workers", num_workers, minimum=1)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "collections": {name: c.to_json_dict() for name, c in self.collections.items()},
            "_meta": {"num_workers": self._num_workers},
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> CollectionManager:
        parse = cls.collection_class.from_dict
        manager = cls({n: parse(c) for n, c in params["collections"].items()}, create_default=False)
        manager.set_num_workers(params.get("_meta", {}).get("num_workers", 1))
        return manager

    @classmethod
    def load_from_string(cls, s: str) -> CollectionManager:
        """Parse the text of a collections file."""
        return cls.from_json(s)

    @classmethod
    def load(cls, filename: str | os.PathLike[str]) -> CollectionManager:
        """Read a collections file."""
        with open(filename, "rb") as file:
            return cls.from_json(file.read())

    def export(self, out_dir: str | os.PathLike[str], filename: str) -> None:
        """Write `<out_dir>/collections/000000000/<filename>`."""
        path = os.path.join(out_dir, COLLECTIONS_FOLDER, filename)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.tmp", "w", encoding="utf-8") as file:
            file.write(self.to_json())
        os.replace(f"{path}.tmp", path)
