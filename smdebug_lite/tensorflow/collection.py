"""TensorFlow's built-in collections, and choosing tensors by variable or by layer."""

from __future__ import annotations

from typing import Any

from smdebug_lite.core import changes, collection
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.tensorflow import values

ON_BY_DEFAULT = (Keys.LOSSES, Keys.METRICS, Keys.SM_METRICS)

# Collections whose members exist only while a step runs, and those that can be read between steps.
INSIDE = (Keys.GRADIENTS, Keys.LAYERS, Keys.INPUTS, Keys.OUTPUTS)
OUTSIDE = (Keys.WEIGHTS, Keys.BIASES, Keys.OPTIMIZER_VARIABLES, Keys.LOSSES, Keys.METRICS)


class Collection(collection.Collection):
    """A collection that can also take variables, a graph's tensors and a layer's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Requests that wait for the hook, which knows the names.
        self.variables: list[Any] = []
        self.layers: list[tuple[Any, bool, bool]] = []

    def add(self, arg: Any) -> None:
        """Include a variable, a tensor of a `tf.compat.v1` graph, or a list of them."""
        if isinstance(arg, list | tuple | set):
            for item in arg:
                self.add(item)
        elif values.is_variable(arg):
            self.variables.append(arg)
            changes.note()
        elif values.is_symbolic(arg):
            self.add_tensor_name(arg.name)
        else:
            raise SMDebugTypeError(
                f"add takes variables and a graph's tensors, not {arg!r:.80}. Use add_keras_layer "
                "for a layer, include for names, and hook.save_tensor for a value."
            )

    add_tensor = add_variable = add

    def add_keras_layer(self, layer: Any, inputs: bool = False, outputs: bool = True) -> None:
        """Include what goes into, or comes out of, a layer of the model."""
        if not values.is_a(layer, "Layer"):
            raise SMDebugTypeError(
                f"add_keras_layer takes a Keras layer, not {layer!r:.80}. "
                "To choose tensors by name, use include()."
            )
        self.layers.append((layer, inputs, outputs))
        changes.note()

    def is_empty(self) -> bool:
        filled_by_hook = self.name in INSIDE or self.name in OUTSIDE
        return not (filled_by_hook or self.variables or self.layers) and super().is_empty()


class CollectionManager(collection.CollectionManager):
    """The collections of a TensorFlow hook. A tensor joins a built-in one by what it is."""

    collection_class = Collection
    built_in = dict.fromkeys((*OUTSIDE, *INSIDE, Keys.SM_METRICS, Keys.DEFAULT, Keys.ALL), ())
