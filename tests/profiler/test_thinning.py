import math
import random
from collections import Counter

import pytest

from smdebug_lite import modes
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.profiler import MergedTimeline, MergeUnit
from smdebug_lite.profiler.thinning import SampleThinner, SpanThinner
from smdebug_lite.storage.system_file import Metric
from tests.profiler.helpers import events_in, run_steps, step_numbers

STEP = "Step:ModeKeys.TRAIN"
CPU = Metric("cpu", "total", "TotalCPUUtilization")


def thinned(numbers, wait_us=lambda number: 0):
    """What is written of steps of 10 ms, which reach the thinner in uneven batches."""
    spans, now = [], 1
    for number in numbers:
        now += wait_us(number)
        step = modes.TRAIN, number, number
        spans += [(p, p, now, now + 10_000, (1, "main"), step, None) for p in ("Forward", STEP)]
        now += 10_000
    thinner, kept, rng, start = SpanThinner(), [], random.Random(0), 0
    while start < len(spans):
        kept += thinner.thin(spans[start : (start := start + rng.randint(1, 99))])
    kept += thinner.rest()
    assert set(Counter(span[5] for span in kept).values()) == {2}  # Whole steps, and each once.
    return {span[5][2]: (span[6] or {}).get("stands_for", 1) for span in kept if span[0] == STEP}


def test_each_doubling_keeps_as_many_steps_and_they_stand_for_all():
    kept = thinned(range(1 << 15))
    assert set(range(1024)) | set(range((1 << 15) - 32, 1 << 15)) <= kept.keys()
    regular = [step for step, count in kept.items() if count and step >= 1024]
    assert Counter(int(math.log2(step)) for step in regular) == dict.fromkeys(range(10, 15), 512)
    assert sum(kept.values()) == 1 << 15


def test_outliers_are_kept_with_the_step_before():
    kept = thinned(range(9000), lambda n: 90_000 * (n == 8300))
    assert [s for s in kept if 8200 <= s < 8440 and not kept[s]] == [8299, 8300]


def test_frequent_outliers_do_not_undo_the_thinning_or_hide_a_far_worse_one():
    first, worst = 1 << 20, (1 << 20) + 9003
    kept = thinned(
        range(first, first + 10_000), lambda n: 40_000 * (n % 9 == 0) + 10**6 * (n == worst)
    )
    assert worst in kept and set(range(first, first + 32)) <= kept.keys() and len(kept) < 80


def test_means_of_samples_keep_the_total_and_a_jump_stays_as_it_is():
    rng = random.Random(0)
    values = [5.0 if n == 7000 else rng.uniform(80, 100) for n in range(9600)]
    thinner = SampleThinner()
    kept = thinner.thin((n + 1, [(CPU, value)]) for n, value in enumerate(values)) + thinner.rest()
    assert [readings[0][1] for _, readings in kept[:600]] == values[:600]
    assert (7001, [(CPU, 5.0)]) in kept and 1800 <= len(kept) <= 1803
    starts = [0, *(end for end, _ in kept[:-1])]
    for start, (end, [(_, mean)]) in zip(starts, kept, strict=True):
        assert mean == pytest.approx(sum(values[start:end]) / (end - start))


@pytest.mark.parametrize("asked", [False, True])
def test_only_a_timeline_that_no_config_asked_for_is_thinned(configure, start, run, asked):
    if asked:
        configure()
    profiler = start(always=True)
    run_steps(profiler, range(5000))
    profiler.close()
    kept = step_numbers(events_in(run, STEP))
    assert kept[:1024] == list(range(1024)) and kept[-32:] == list(range(4968, 5000))
    assert len(kept) == 5000 if asked else len(kept) < 2400
    for missing in sorted(set(range(5000)) - set(kept))[:1]:
        with pytest.raises(SMDebugValueError, match="watch keeps only some"):
            MergedTimeline(run).merge_timeline(missing, missing + 1, MergeUnit.STEP)
