"""Seeing what an optimizer is given, in either Keras and on any number of replicas."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import Patches
from smdebug_lite.tensorflow import internals, optimizers, replicas, values
from smdebug_lite.tensorflow.internals import unconverted


class Given(NamedTuple):
    """The arguments of one update. `summed`: the gradients are those of all replicas together."""

    optimizer: Any
    gradients: Any
    variables: Any
    summed: bool = False
    scaled: bool = False

    def scale(self) -> Any:
        """What the loss was multiplied by, as far as the gradients still carry that."""
        return self.optimizer.scale_loss(1.0) if self.scaled else 1.0

    def updated(self) -> list[Any]:
        """The variables, also where Keras 3 was not told them."""
        if self.variables is None:
            return internals.optimized_variables(self.optimizer)
        return list(self.variables)


Around = Callable[[Given], contextlib.AbstractContextManager[Any]]


def surround(patches: Patches, optimizer: Any, around: Around) -> None:
    """Have each update run in `with around(given)`.

    AutoGraph may convert these wrappers, and through them an optimizer of the user's own.
    """
    keras_3 = isinstance(optimizer, values.OPTIMIZER)
    original = optimizer.apply if keras_3 else optimizer.apply_gradients

    @unconverted
    def of_lists(gradients: Any, variables: Any) -> tuple[Any, Any]:
        variables = None if variables is None else list(variables)
        return variables, around(Given(optimizer, gradients, variables, scaled=True))

    @unconverted
    def of_pairs(given: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        pairs = list(given)
        summed = bool(options.get("skip_gradients_aggregation"))
        summed = summed or not options.get("experimental_aggregate_gradients", True)
        return pairs, around(Given(optimizer, *unzipped(pairs), summed))

    def apply(grads: Any, trainable_variables: Any = None) -> Any:
        variables, block = of_lists(grads, trainable_variables)
        with block:
            return original(grads, variables)

    def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs, block = of_pairs(grads_and_vars, kwargs)
        with block:
            return original(pairs, *args, **kwargs)

    wrapper = apply if keras_3 else apply_gradients
    patches.set(optimizer, wrapper.__name__, wrapper)


@contextlib.contextmanager
def showing(given: Given, listener: Callable[[Given], None], faults: Faults) -> Iterator[None]:
    """Around an update: show its gradients. Across workers, once the optimizer has summed them."""

    def contained(function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            faults.report("tensors not saved", "Cannot catch the gradients", error)

    def watch_sum(core: Any) -> None:
        name = internals.gradient_sum_method(core)
        original = getattr(core, name)

        @unconverted
        def summing(grads_and_vars: Any) -> Any:
            pairs = list(original(grads_and_vars))
            contained(listener, Given(given.optimizer, *unzipped(pairs), summed=True))
            return pairs

        patches.set(core, name, summing)

    replica = replicas.current()
    with Patches() as patches:
        if given.summed or replica is None or not replica.across_workers:
            contained(listener, given)
        elif replica.speaks:
            contained(watch_sum, optimizers.inner(given.optimizer))
        yield


def unzipped(pairs: list[Any]) -> tuple[list[Any], list[Any]]:
    """The gradients and the variables of such pairs."""
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
