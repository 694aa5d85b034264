"""The private PyTorch functions that we need, in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])

# The number of the backward pass that this thread is in, or -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id

is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: call `callback` when it ends."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Queued twice, so that it follows callbacks that are queued later, such as DDP's all-reduce.
    queue(lambda: queue(callback))


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own tensor operations away from autocast and from the job's modes.

    Selective checkpointing, for one, counts operations and would be put out by ours.
    """
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        yield


def run_while_compiling(function: Function) -> Function:
    """Have torch.compile call `function` once, as it traces, and leave it out of the graph.

    This is `torch.compiler.assume_constant_result`, without its second of imports.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
