"""Findings across workers, on runs whose vitals are given. test_ranks.py has real ones."""

import numpy as np
import pytest

from smdebug_lite.core.vitals import (
    EVALUATION_LAYOUT,
    FINGERPRINT,
    PARAMETERS,
    Layout,
    ParameterVitals,
)
from smdebug_lite.rules import Status
from tests.diagnosis.runs import Run, falling

STEPS = np.arange(400)
KILLED = {"process_birth": -9.0}  # No process of this id began then.


@pytest.fixture
def job(tmp_path):
    def make(count=4, steps=0):
        ranks = [Run(tmp_path / "run", rank, count) for rank in range(count)]
        return [r.train(falling(steps, seed=n)) for n, r in enumerate(ranks)] if steps else ranks

    return make


def verdict(ranks, ended=True):
    issues = [f for f in ranks[0].diagnosis(ended) if f.status is Status.ISSUES_FOUND]
    return [(f.rule, f.worker, f.where) for f in issues]


def in_lockstep(ranks, extra, waits_in="communication", compute=0.02):
    """`extra` has each rank's further seconds by phase. All wait for the slowest."""
    own = [{"forward": compute, **extra.get(rank, {})} for rank in range(len(ranks))]
    totals = [sum(phases.values()) + 0 * STEPS for phases in own]
    for number, (rank, phases) in enumerate(zip(ranks, own, strict=True)):
        if waits_in:
            phases[waits_in] = phases.get(waits_in, 0) + np.max(totals, 0) - totals[number]
        rank.train(falling(400, seed=number), **{f"{p}_seconds": s for p, s in phases.items()})
    return ranks


def hiccups(seed):
    random = np.random.default_rng(seed)
    return 0.02 + (random.random(400) < 0.4) * random.exponential(0.03, 400)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, None),
        ({rank: {"forward": hiccups(rank)} for rank in range(12)}, None),
        ({0: {"other": (STEPS % 2 == 0) * 0.1}}, None),
        ({0: {"data": (STEPS % 5 == 0) * 0.04, "inference": (STEPS % 50 == 0) * 3}}, None),
        ({3: {"forward": 0.026}}, None),
        ({11: {"data": 0.05}}, ("worker_11", "data")),
        ({2: {"data": (STEPS % 4 == 0) * 0.2}}, ("worker_2", "data")),
        ({0: {"other": 0.02}}, ("worker_0", "other")),
        ({5: {"backward": (STEPS >= 300) * 0.03}}, ("worker_5", "backward")),
        ({4: {"forward": 0.04}, 7: {"forward": 0.06}}, ("worker_7", "forward")),
    ],
)
def test_stragglers(job, extra, expected):
    found = verdict(in_lockstep(job(12), extra))
    assert found == ([("Straggler", *expected)] if expected else [])


@pytest.mark.parametrize("phase", ["forward", "data"])
def test_batches_of_uneven_cost_make_no_straggler(tmp_path, phase):
    for seed in range(25):
        random = np.random.default_rng(seed)
        ranks = [Run(tmp_path / str(seed), rank, 2) for rank in range(2)]
        uneven = {rank: {phase: random.exponential(1, 400) ** 2} for rank in range(2)}
        assert "Straggler" not in [rule for rule, _, _ in verdict(in_lockstep(ranks, uneven))]


def test_a_straggler_comes_with_its_figures_and_explains_its_loader(job):
    ranks = in_lockstep(job(), {1: {"data": (STEPS >= 100) * 0.06}})
    [finding] = ranks[0].diagnosis()
    assert (finding.step, finding.evidence["last_step"]) == (100, 399)
    assert finding.evidence["share"] == pytest.approx(0.06 / 0.08, abs=0.02)
    assert finding.evidence["communication_seconds"] == pytest.approx(0.06, abs=1e-3)
    assert [consequence.rule for consequence in finding.consequences] == ["InputBound"]


@pytest.mark.parametrize(
    ("phase", "waits_in", "expected"),
    [("data", "backward", ["worker_1"]), ("forward", "backward", []), ("forward", None, [])],
)
def test_where_waits_are_not_seen_no_waiting_rank_is_blamed(job, phase, waits_in, expected):
    ranks = in_lockstep(job(2), {1: {phase: 0.07}}, waits_in)
    assert [worker for _, worker, _ in verdict(ranks)] == expected


def test_a_loader_that_is_slow_everywhere_makes_no_straggler(job):
    ranks = in_lockstep(job(2), {rank: {"data": 0.05} for rank in range(2)})
    assert verdict(ranks) == [("InputBound", "worker_0", "data")]


def test_losses_are_judged_by_their_mean(job):
    ranks = job()
    ranks[0].train(np.r_[falling(100), np.zeros(100)])
    for rank in ranks[1:]:
        rank.train(np.r_[falling(100), np.full(100, 40.0)])
    [finding] = ranks[0].diagnosis()
    assert (finding.rule, finding.step, finding.evidence["peak_loss"]) == ("Divergence", 100, 30)


@pytest.mark.parametrize(
    ("height", "expected"), [(3, []), (900, [("LossSpike", "worker_9", "loss")])]
)
def test_a_spike_counts_if_it_moves_the_mean_and_names_its_rank(job, height, expected):
    ranks = job(32)
    for number, rank in enumerate(ranks):
        rank.train(falling(400, seed=number) + height * (STEPS == 250) * (number == 9))
    assert verdict(ranks) == expected


def test_evaluations_of_any_rank_count(job):
    ranks, steps = job(2, steps=400), STEPS[::20]
    ranks[1].table(EVALUATION_LAYOUT, steps, 0.5 + abs(steps[:, None] - 60) / 200)
    assert ranks[0].issues() == [("Overfitting", 60)]


def with_weights(rank, prints, names=("a.weight", "a.bias"), gradient=1.0, shards=(), every=4):
    layout = Layout(PARAMETERS, (*ParameterVitals._fields, FINGERPRINT), names, (), (9, 3), shards)
    rows = [
        [(gradient, 1 + step / 99, 0.01, 1, 1, step + offset) for offset in prints(step)]
        for step in STEPS[::every]
    ]
    rank.table(layout, STEPS[::every], np.array(rows))


def test_each_stage_of_a_pipeline_is_judged(job):
    ranks = job(2, steps=400)
    with_weights(ranks[0], lambda step: (0, 0))
    with_weights(ranks[1], lambda step: (5, 5), ("b.weight", "b.bias"), gradient=0)
    assert verdict(ranks) == [("NoGradient", "worker_1", "b")]


@pytest.mark.parametrize("odd", [0, 2])
def test_the_replica_that_drifts_is_named(job, odd):
    ranks = job(steps=400)
    for number, rank in enumerate(ranks):
        with_weights(rank, lambda s, n=number: (0, n == odd and s > 100), every=4 << number % 2)
    [finding] = ranks[0].diagnosis()
    assert (finding.rule, finding.worker, finding.step) == ("ReplicaDrift", f"worker_{odd}", 104)
    assert finding.evidence["parameters"] == ["a.bias"]


@pytest.mark.parametrize(
    ("prints", "options", "drifts"),
    [
        (lambda step: (step % 12 > 0, 0), {}, False),  # Averaged now and then.
        (lambda step: (1, step > 0), {"gradient": 2}, False),  # Split by hand; the bias began at 0.
        (lambda step: (1, step > 0), {"shards": ("4:8", "4:8")}, False),
        (lambda step: (1, 1), {}, True),  # The same gradients, and never the same weights.
    ],
)
def test_weights_that_may_differ(job, prints, options, drifts):
    ranks = job(2, steps=400)
    with_weights(ranks[0], lambda step: (0, 0))
    with_weights(ranks[1], prints, **options)
    assert ranks[0].issues() == [("ReplicaDrift", 0)] * drifts


def test_a_nan_is_blamed_on_no_rank_that_it_only_reached(job):
    ranks = job(steps=50)
    for rank in ranks[:2]:
        rank.incident("non_finite", 50, "communication", age=0, began_here=False)
    assert verdict(ranks, ended=False) == []
    ranks[3].incident("non_finite", 50, "backward", where="fc", age=0, began_here=True)
    [finding] = ranks[0].diagnosis(ended=False)
    assert (finding.worker, finding.where) == ("worker_3", "fc")
    assert finding.consequences[0].evidence["workers"] == ["worker_0", "worker_1"]


WAITS = {"phase": "communication", "where": "train.py:9"}
SYNCS = {"phase": "other", "where": "train.py:12"}  # As a GPU's wait shows.
LOADS = {"phase": "data", "where": "data.py:3"}
RESTS = {"phase": "other", "where": "train.py:20", "between_steps": True}


@pytest.mark.parametrize(
    ("stalls", "expected"),
    [
        ([WAITS, WAITS, LOADS], ("worker_2", "data.py:3")),
        ([SYNCS, LOADS, SYNCS], ("worker_1", "data.py:3")),
        ([WAITS, RESTS, WAITS], ("worker_1", "train.py:20")),
        ([WAITS, None, WAITS], ("worker_1", None)),
        ([WAITS, {**WAITS, "where": "train.py:5"}, WAITS], ("worker_1", "train.py:5")),
        ([{**WAITS, "age": 0}, None, None], None),  # The others have yet to report.
        ([RESTS, WAITS, WAITS], None),  # A long checkpoint.
        ([None, WAITS, WAITS], None),  # A long evaluation.
        ([{**RESTS, "age": 700}, WAITS, WAITS], ("worker_0", "train.py:20")),
        ([RESTS, RESTS, RESTS], None),
    ],
)
def test_the_rank_that_hangs_is_named_while_the_job_runs(job, stalls, expected):
    ranks = job(3, steps=50)
    for rank, stall in zip(ranks, stalls, strict=True):
        if stall:
            rank.incident("stall", 50, **stall)
    assert verdict(ranks, ended=False) == ([("Stall", *expected)] if expected else [])


def test_a_wait_for_a_rank_that_is_not_recorded_is_a_stall(job):
    [rank] = job(1, steps=50)
    [finding] = rank.note(world_size=8).incident("stall", 50, **WAITS).diagnosis(ended=False)
    assert finding.rule == "Stall" and "not recorded here" in finding.message


def test_a_wait_for_a_checkpoint_that_ended_is_no_issue(job):
    ranks = job(2, steps=100)
    ranks[0].incident("stall", 50, **RESTS)
    ranks[1].incident("stall", 51, **WAITS)
    assert verdict(ranks) == []


STANDING = {"waits": WAITS, "syncs": SYNCS, "rests": RESTS}


def end(rank, how):
    errors = {"raises": "forward", "breaks": "communication"}
    if how in errors:
        rank.incident("crash", 50, errors[how], error="RuntimeError", fatal=True)
    if how in STANDING:
        rank.incident("stall", 50, **STANDING[how])
    fields = {"killed": KILLED, "far": {"machine": "another"}, "closes_late": {"end_us": 1 << 52}}
    fields |= {state: {} for state in STANDING}
    fields["terminated"] = {**KILLED, "signal": "SIGTERM"}
    rank.note(**fields.get(how, {"end_us": 9}))


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ("breaks killed terminated", 1),
        ("terminated terminated killed", 2),
        ("waits killed waits", 1),
        ("killed raises breaks", 1),
        ("breaks breaks closes", 2),
        ("breaks far breaks", 1),
        ("syncs syncs killed", 2),
        ("waits waits closes", 2),
        ("rests closes closes", None),
        ("raises closes closes", None),
        ("closes_late waits waits", None),
        ("killed killed killed", None),
        ("terminated breaks terminated", None),
        ("raises raises raises", None),
        ("closes killed closes", None),
    ],
)
def test_the_rank_that_died_is_told_from_those_that_followed(job, ends, expected):
    ranks = job(3, steps=50)
    for rank, how in zip(ranks, ends.split(), strict=True):
        end(rank, how)
    died = [] if expected is None else [("WorkerDied", f"worker_{expected}")]
    found = [each[:2] for each in verdict(ranks, ended=not STANDING.keys() & {*ends.split()})]
    has_crashed = not died and {"raises", "breaks"} & {*ends.split()}
    assert [rule for rule, _ in found] == ["Crash"] if has_crashed else found == died
