"""Statistics of every innermost layer's output, from a forward pass on the side."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.capture.flight.figures import PARTS, activation_table
from smdebug_lite.core.vitals import ACTIVATIONS, ActivationVitals, Layout
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.names import Catalog
from smdebug_lite.tensorflow.watching.side import SideRun, Trace
from smdebug_lite.tensorflow.watching.spying import gradient_norms
from smdebug_lite.tensorflow.watching.stepping import WatchedStep

# A larger tensor is judged by evenly spread rows, with all of its units.
_MAX_ELEMENTS = 1 << 16
_MIN_ROWS = 64
# Each shape of batch needs a trace. Batches of further shapes are not sampled.
_MAX_TRACES = 3


class LayerSample(NamedTuple):
    """A row of the table; and, of a step that cannot report them itself, its gradients' norms."""

    layout: Layout
    table: np.ndarray
    variables: list[Any]
    norms: list[float]


class ActivationProbe:
    """`layers` are all of the model's."""

    def __init__(self, watched: WatchedStep, layers: list[Any], catalog: Catalog) -> None:
        self._watched, self._layers, self._catalog = watched, layers, catalog
        self._runs: list[tuple[SideRun, Layout, list[bool], list[Any]]] = []
        self._traced: tuple[Layout, list[bool], list[Any]]

    def take(self, batch: Any) -> LayerSample | None:
        """What the coming step will compute. Raises Unsafe if that cannot be had without harm."""
        known = next((entry for entry in self._runs if entry[0].fits(batch)), None)
        if known is None:
            if len(self._runs) == _MAX_TRACES:
                return None
            jit_compile = bool(self._watched.model.jit_compile)  # XLA has its own random numbers.
            run = SideRun(self._watched, self._layers, self._observe, batch, jit_compile)
            self._runs.append(known := (run, *self._traced))
        run, layout, with_input, variables = known
        cells, norms = run.run(batch)
        table = activation_table(cells.numpy(), with_input)
        return LayerSample(layout, table, variables, norms.numpy().tolist())

    def _observe(self, trace: Trace) -> tuple[Any, Any]:
        tf = sys.modules["tensorflow"]
        kinds: dict[str, str] = {}
        cells, with_input, latest = [], [], -1
        measure = tf.function(_measure, autograph=False)  # Traced once for each shape.
        batch = set(map(id, values.leaves(trace.batch)))
        for call in trace.calls:
            layer, name = call.layer, self._catalog.layer_name(call.layer)
            is_innermost, latest = call.operations.start > latest, call.operations.start
            # What runs after an update would have needed that update.
            if not (name and is_innermost) or name in kinds or call.updates_before:
                continue
            outputs = list(filter(_is_activation, call.outputs[:1]))
            if outputs and "Dropout" not in type(layer).__name__:
                inputs = [t for t in call.inputs[:1] if _is_activation(t) and id(t) not in batch]
                inputs = inputs if layer.weights and kinds else []
                first = getattr(layer, "data_format", None) == "channels_first"
                cells += [measure(tensor, first) for tensor in inputs + outputs]
                kinds[name] = type(layer).__name__
                with_input.append(bool(inputs))
        layout = Layout(ACTIVATIONS, ActivationVitals._fields, tuple(kinds), tuple(kinds.values()))
        if self._runs and vars(self._runs[0][1]) == vars(layout):
            layout = self._runs[0][1]
        updates = trace.updates if self._watched.inside is None and not trace.updates[1:] else []
        self._traced = layout, with_input, updates[0].variables if updates else []
        norms = gradient_norms(updates[0]) if updates else tf.zeros(0)
        return tf.stack(cells) if cells else tf.zeros((0, PARTS)), norms


def _is_activation(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating and tensor.shape.rank and tensor.shape.num_elements() != 0)


def _measure(tensor: Any, channels_first: bool) -> Any:
    tf = sys.modules["tensorflow"]
    if channels_first and tensor.shape.rank > 2:
        tensor = tf.transpose(tensor, [0, *range(2, tensor.shape.rank), 1])
    rows = tf.reshape(tensor, (-1, tensor.shape[-1] or tf.shape(tensor)[-1]))
    if rows.shape.is_fully_defined():
        stride = min(rows.shape.num_elements() // _MAX_ELEMENTS, rows.shape[0] // _MIN_ROWS)
        rows = rows[:: stride - 1 | 1] if stride > 2 else rows  # Odd, so as to reach every place.
    rows = tf.cast(rows, tf.float32)
    sizes, mean = tf.abs(rows), tf.reduce_mean(rows)
    spread = tf.sqrt(tf.reduce_mean(tf.square(rows - mean)))
    shares = (tf.reduce_all(rows == 0, 0), sizes > 0.99, sizes < 0.01)
    counted = [tf.reduce_mean(tf.cast(share, tf.float32)) for share in shares]
    return tf.stack([mean, spread, tf.reduce_min(rows), tf.reduce_max(rows), *counted])
