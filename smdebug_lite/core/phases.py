"""The parts of a training step, as the timeline names them and as the vitals do."""

# By a span's phase. Communication is left out: its spans overlap these.
PHASE_OF_SPAN = {
    "DataLoaderIter": "data",
    "DataIterator": "data",
    "Forward": "forward",
    "Backward": "backward",
    "Optimizer": "optimizer",
}
