"""Rules on what a model is fed."""

from __future__ import annotations

import math

import numpy as np

from smdebug_lite.detectors.builtin.base import TensorRule
from smdebug_lite.detectors.parameters import count, number, numbers, patterns
from smdebug_lite.detectors.saved import Saved
from smdebug_lite.exceptions import SMDebugValueError

_MODEL_INPUTS = r"_input_0$|^inputs"


class CheckInputImages(TensorRule):
    """The mean of a colour channel of the input images is far from 0."""

    threshold_mean: float = number(0.2, "How far from 0 a channel's mean may be.")
    threshold_samples: int = count(500, "How many images make a mean.")
    regex: list[str] = patterns(".*hybridsequential0_input_0", "Patterns of the input images.")
    channel: int = count(1, "The colour axis: 1 for NCHW, 3 for NHWC.", low=0)

    subject = "input"
    lookalikes = _MODEL_INPUTS
    to_save = (
        "Record the model's input with include_regex (in PyTorch, '<ModelClass>_input_0'), and "
        "give the rule that pattern as regex."
    )
    too_few = "Fewer images were saved than threshold_samples."
    to_save_values = "Save raw values, or ReductionConfig(reductions=['mean'], save_shape=True)."
    advice = "Subtract each channel's mean from the images, and divide by its standard deviation."

    def set_up(self) -> None:
        super().set_up()
        self._sums: dict[tuple[str, str], tuple[np.ndarray, int]] = {}

    def selection(self) -> tuple[list[str], list[str]]:
        return [], self.regex

    def look(self, tensor: Saved) -> None:
        flat, shape = tensor.flat, tensor.shape
        if flat is not None and shape:
            axis = self.channel if self.channel < len(shape) and len(shape) >= 4 else None
            if axis is None and len(shape) >= 4:
                raise SMDebugValueError(
                    f"channel is {self.channel}, but {tensor.name} has the shape {shape}."
                )
            blocks = flat.reshape(shape[0], -1) if axis != 0 else flat.reshape(1, -1)
            # Over the batch first: that is the fast direction, and leaves little for float64.
            sums = blocks.sum(axis=0, dtype=np.float64 if len(blocks) > 1024 else None)
            before, channels = (
                (math.prod(shape[1:axis]), shape[axis]) if axis is not None else (1, 1)
            )
            sums = sums.reshape(before, channels, -1).sum(axis=(0, 2), dtype=np.float64)
            means = sums / (flat.size // channels)
        elif shape and (mean := tensor.stored("mean")) is not None:
            means = np.array([mean])
        else:
            return self.without_value(tensor)
        total, images = self._sums.pop(tensor.key, (means, 0))
        total, images = (total, images) if images and len(total) == len(means) else (0 * means, 0)
        total, images = total + means * shape[0], images + shape[0]
        if images < self.threshold_samples:
            self._sums[tensor.key] = total, images
            return
        self.judged(tensor)
        means = total / images
        channel = int(np.argmax(np.abs(means)))
        if abs(worst := float(means[channel])) > self.threshold_mean:
            which = f"of channel {channel} " * (len(means) > 1)
            message = (
                f"The mean {which}over {images:,} images is {worst:.3g}, more than "
                f"{self.threshold_mean:g} from 0."
            )
            self.suspect(tensor, message, mean=worst, channel=channel, images=images)


class NLPSequenceRatio(TensorRule):
    """A token, such as padding, makes up too much of a batch."""

    tensor_regex: list[str] = patterns(".*embedding0_input_0", "Patterns of the token ids.")
    token_values: list[float] = numbers("0", "The ids of the tokens to count.")
    token_thresholds_percent: list[float] = numbers("50", "Each one's largest share.", 0, 100)

    subject = "input"
    lookalikes = r"(?i)embed.*input|^inputs"
    to_save = (
        "Record the embedding's input with include_regex (in PyTorch, '<module>_input_0'), and "
        "give the rule that pattern as tensor_regex."
    )
    advice = (
        "For padding, batch sequences of like length or shorten the maximum. For unknown words, "
        "check the tokenizer and enlarge the vocabulary."
    )

    def set_up(self) -> None:
        super().set_up()
        if len(self.token_thresholds_percent) == 1:
            self.token_thresholds_percent *= len(self.token_values)
        if len(self.token_values) != len(self.token_thresholds_percent):
            raise SMDebugValueError(
                "give one of token_thresholds_percent for each of token_values."
            )

    def selection(self) -> tuple[list[str], list[str]]:
        return [], self.tensor_regex

    def look(self, tensor: Saved) -> None:
        if (ids := tensor.value) is None or not ids.size or ids.dtype.kind not in "biuf":
            return self.without_value(tensor)
        self.judged(tensor)
        for token, most in zip(self.token_values, self.token_thresholds_percent, strict=True):
            token = int(token) if token == int(token) else token
            if (share := 100 * np.count_nonzero(ids == token) / ids.size) > most:
                message = (
                    f"Token {token} is {share:.3g}% of its {ids.size:,} tokens, above {most:g}%."
                )
                self.suspect(
                    tensor, message, share - most, token=token, percent=share, threshold=most
                )
