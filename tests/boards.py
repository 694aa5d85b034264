"""Reading what we export with TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)


def read_board(folder):
    """One of TensorBoard's runs, with nothing sampled away."""
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
