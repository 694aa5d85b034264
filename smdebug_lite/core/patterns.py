"""Matching names against a user's regular expression, in bounded time.

`re` would take days for `(\\w|[a-z_]|..)*!` on a name of 60 letters, and hold the GIL meanwhile.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import lru_cache

from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import SMDebugValueError

_SECONDS = 0.5
# `regex` writes counted repeats out in memory.
_MAX_REPEATS, _COUNT = 30_000, r"\{0*([1-9]\d*)"
_USUAL_NAME = "model_encoder_layers_11_self_attention_output_dense_weight"
_ADVICE = "Write it with fewer repeats such as * and +."


@lru_cache(maxsize=4096)
def finder(pattern: str | re.Pattern[str], at_start: bool = False) -> Callable[[str], bool]:
    """A function that says whether `re.search`, or with `at_start` `re.match`, finds the pattern.

    Raises `re.error` for a wrong pattern, and SMDebugValueError if it is too slow on a usual name.
    """
    import regex  # Readers import fast without it.

    checked = re.compile(pattern)
    text, counts = checked.pattern, re.findall(rf"(?<!\)){_COUNT}", checked.pattern)
    refusal = SMDebugValueError(f"{text!r:.200} could take hours to match one name. {_ADVICE}")
    nested = math.prod(map(int, re.findall(rf"\){_COUNT}", text)))
    if nested * max(map(int, counts), default=1) > _MAX_REPEATS:
        raise refusal
    flags = sum(getattr(regex, flag) for flag in "AIMSX" if checked.flags & getattr(re, flag))
    compiled = regex.compile(text, flags)
    look = compiled.match if at_start else compiled.search
    try:
        look(_USUAL_NAME, timeout=_SECONDS)
    except TimeoutError:
        raise refusal from None
    given_up = False

    def finds(name: str) -> bool:
        nonlocal given_up
        try:
            return not given_up and look(name, timeout=_SECONDS) is not None
        except TimeoutError:
            given_up = True
            logger.warning("%.200r is too slow, and matches nothing from now on. %s", text, _ADVICE)
            return False

    return finds
