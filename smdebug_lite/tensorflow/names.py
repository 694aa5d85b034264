"""What a model's layers and variables are called.

Keras 3 names every kernel `kernel`, and even its paths repeat. So names are built from where a
layer sits in its model: `encoder/dense/kernel`. What still repeats gets `_1`, `_2`, in the
model's order.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import internals, values


class Weight(NamedTuple):
    """A variable, its path as in `encoder/dense/kernel`, and the outermost layer that holds it."""

    variable: Any
    path: str
    layer: str | None

    @property
    def name_in_fit(self) -> str:
        """As `fit`, `evaluate` and `predict` save it."""
        return f"{self.layer}/{self.name_in_loop}" if self.layer else self.name_in_loop

    @property
    def name_in_loop(self) -> str:
        """As a loop of the user's own saves it."""
        return f"weights/{self.path}:0"

    @property
    def gradient_name(self) -> str:
        """Its gradient's name."""
        return f"gradients/{self.path}Grad"

    @property
    def collection(self) -> str:
        """Either weights or biases."""
        return weight_collection(self.path)


def weight_collection(path: str) -> str:
    """A variable is a bias if its own name says so, whatever its layer is called."""
    return CollectionKeys.BIASES if "bias" in path.rpartition("/")[2] else CollectionKeys.WEIGHTS


def own_path(variable: Any) -> str:
    """The variable's full name in its framework."""
    # Not by getattr: for a name that it lacks, a distributed variable calls a collective.
    path = variable.path if isinstance(variable, values.VARIABLE) else None
    return (path or variable.name).removesuffix(":0")


def unique(name: str, taken: set[str]) -> str:
    """`name`, numbered if need be, which is then taken too."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate


def sublayers(layer: Any, faults: Faults) -> list[Any]:
    """The layers that a layer holds directly and that compute something."""
    try:
        found = internals.sublayers(layer)
    except internals.Missing as error:
        faults.notice("sublayers", f"Layers inside other layers are not saved: {error}.")
        return []
    return [child for child in found if type(child).__name__ != "InputLayer"]


class Catalog:
    """The names of some models' layers and variables, and of variables that belong to none."""

    def __init__(self, models: Iterable[Any], strays: Iterable[Any], faults: Faults) -> None:
        self.weights: list[Weight] = []
        self._faults = faults
        self._layers: dict[int, tuple[Any, str]] = {}
        self._weights: dict[int, Weight] = {}
        self._labels: set[str] = set()
        self._paths: set[str] = set()
        for model in models:
            for layer in sublayers(model, faults):
                self._add_layer(layer, "")
            self._add_weights(model, model.name)
        for variable in strays:
            self.weight(variable)

    def layer_name(self, layer: Any) -> str | None:
        """None for a layer that is no part of the models."""
        return self._layers[id(layer)][1] if id(layer) in self._layers else None

    def knows(self, variable: Any) -> bool:
        """Whether the variable has a name already."""
        return id(variable) in self._weights

    def weight(self, variable: Any) -> Weight:
        """A variable's entry. One that belongs to no model goes by its own name."""
        return self._weights.get(id(variable)) or self._add(variable, own_path(variable), None)

    def _add_layer(self, layer: Any, prefix: str) -> None:
        if id(layer) not in self._layers:
            label = unique(prefix + layer.name, self._labels)
            self._layers[id(layer)] = layer, label
            for child in sublayers(layer, self._faults):
                self._add_layer(child, f"{label}/")
            self._add_weights(layer, label)

    def _add_weights(self, layer: Any, label: str) -> None:
        """Add those that no sublayer has claimed."""
        try:
            variables = layer.weights
        except ValueError:  # Keras 2 says so of a model that is not built yet.
            return
        for variable in variables:
            if not self.knows(variable):
                name = own_path(variable).rpartition("/")[2]
                self._add(variable, f"{label}/{name}", label.partition("/")[0])

    def _add(self, variable: Any, path: str, layer: str | None) -> Weight:
        weight = self._weights[id(variable)] = Weight(variable, unique(path, self._paths), layer)
        self.weights.append(weight)
        self._weights[id(values.inner(variable))] = weight  # A tape may be given that one.
        return weight
