"""The side of a hook that says what to save and when. All of it may be edited as the job runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from smdebug_lite.capture.plan import Planner
from smdebug_lite.core.collection import Collection, CollectionKeys
from smdebug_lite.core.collection_manager import CollectionManager
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.reduction_config import ReductionConfig
from smdebug_lite.core.save_config import SaveConfig
from smdebug_lite.core.values import to_bool, to_list


class HookCollections:
    """A hook's collections, and the schedule and reductions for those that have none."""

    _manager_class: ClassVar[type[CollectionManager]] = CollectionManager
    _on_by_default: ClassVar[tuple[str, ...]] = (CollectionKeys.LOSSES,)

    tensorboard_dir: str | None

    @property
    def collection_manager(self) -> Any:
        """The CollectionManager that holds the collections."""
        return self._planner.manager

    @property
    def include_collections(self) -> list[str]:
        """The names of the collections that are switched on."""
        return self._planner.switched_on

    @include_collections.setter
    def include_collections(self, names: Iterable[str] | None) -> None:
        self._planner.switched_on = to_list("include_collections", names)

    @property
    def save_config(self) -> SaveConfig:
        """The schedule for collections that have none of their own."""
        return self._planner.save_config

    @save_config.setter
    def save_config(self, config: SaveConfig | Mapping[ModeKeys, Any] | None) -> None:
        self._planner.save_config = SaveConfig.parse(config)

    @property
    def reduction_config(self) -> ReductionConfig | None:
        """The reductions for collections that have none of their own."""
        return self._planner.reduction_config

    @reduction_config.setter
    def reduction_config(self, config: ReductionConfig | None) -> None:
        self._planner.reduction_config = Collection("-", reduction_config=config).reduction_config

    def get_collection(self, name: str, create: bool = True) -> Any:
        """The Collection of this name, made if need be. Only `include_collections` are saved."""
        return self._planner.manager.get(name, create)

    def get_collections(self) -> dict[str, Any]:
        """All collections, by name."""
        return self._planner.manager.collections

    def add_collection(self, collection: Collection) -> None:
        """Add a collection, in place of any of its name, and switch it on."""
        self._planner.manager.add(collection)
        if collection.name not in self._planner.switched_on:
            self._planner.switched_on.append(collection.name)

    def _set_up_collections(
        self,
        reduction_config: ReductionConfig | None,
        save_config: SaveConfig | Mapping[ModeKeys, Any] | None,
        include_regex: str | Iterable[str] | None,
        include_collections: Iterable[str] | None,
        save_all: bool,
    ) -> None:
        listed = to_list("include_collections", include_collections)
        names = list(dict.fromkeys((*self._on_by_default, CollectionKeys.DEFAULT, *listed)))
        save_all = to_bool("save_all", save_all)
        manager = self._manager_class()
        for name in names:
            manager.create_collection(name)
        manager.get(CollectionKeys.DEFAULT).include(() if include_regex is None else include_regex)
        if save_all or CollectionKeys.ALL in names:
            manager.get(CollectionKeys.ALL).include(".*")
        histograms = self.tensorboard_dir is not None
        schedule = SaveConfig.parse(save_config)
        self._planner = Planner(manager, names, save_all, schedule, None, histograms)
        self.reduction_config = reduction_config

    def _lay_over(self, configured: Iterable[Collection]) -> None:
        """Apply a config's settings. Its patterns add to a built-in collection's own."""
        for settings in configured:
            collection = self.get_collection(settings.name)
            collection.include(settings.include_regex)
            collection.reduction_config = settings.reduction_config
            collection.save_config = settings.save_config
            collection.save_histogram = settings.save_histogram
