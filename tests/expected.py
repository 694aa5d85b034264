"""Comparing a trial with an expected.json, which holds what smdebug's own reader returned.

    assert_as_expected(create_trial(out_dir), load_expected(smdebug_run("pytorch_save_all")))

Both sides become flat facts, such as

    steps TRAIN
    modes
    collection weights has Net_conv.weight
    tensor Net_conv.weight steps EVAL
    tensor Net_conv.weight step 2 worker_0 shape
    tensor Net_conv.weight step 2 worker_0 value sum
    tensor Net_conv.weight step 2 worker_0 reduction abs_max head

`except_for` takes regular expressions that are searched for in those names. Each has to excuse at
least one difference, so that none outlives its reason.
"""

import json
import math
import re

import numpy as np

from smdebug_lite import modes
from smdebug_lite.exceptions import TensorUnavailableForStep

ABSENT = "<absent>"


def load_expected(run):
    """The expected.json in an unpacked archive."""
    return json.loads((run / "expected.json").read_text())


def assert_as_expected(trial, expected, *, rtol=1e-5, atol=1e-6, except_for=()):
    """Fail, listing the differences, unless `trial` reads as `expected` says."""
    found = differences(trial, expected, rtol=rtol, atol=atol)
    lines = [
        f"{fact}: {got!r}, expected {wanted!r}"
        for fact, (got, wanted) in found.items()
        if not any(re.search(pattern, fact) for pattern in except_for)
    ]
    lines += [
        f"the exception {pattern!r} excuses nothing"
        for pattern in except_for
        if not any(re.search(pattern, fact) for fact in found)
    ]
    assert not lines, f"{len(lines)} differences:\n" + "\n".join(lines[:60])


def differences(trial, expected, *, rtol=1e-5, atol=1e-6):
    """Each fact on which the two differ, as {name: (the trial's, the expected one)}."""
    got, wanted = _facts(describe(trial)), _facts(expected)
    found = {}
    for fact in sorted(got.keys() | wanted.keys()):
        pair = got.get(fact, ABSENT), wanted.get(fact, ABSENT)
        slack = atol
        if fact.endswith(" sum"):  # Its rounding error goes by the size of its terms.
            terms = wanted.get(fact.removesuffix("sum") + "abs_sum")
            slack += rtol * terms if isinstance(terms, float) else 0
        if not _close(*pair, rtol, slack):
            found[fact] = pair
    return found


def describe(trial):
    """A trial in the form of an expected.json."""
    return {
        "workers": trial.workers(),
        "modes": sorted(mode.name for mode in trial.modes()),
        "steps": {mode.name: trial.steps(mode) for mode in modes},
        "collections": {name: trial.tensor_names(collection=name) for name in trial.collections()},
        "tensors": {name: _describe_tensor(trial, name) for name in trial.tensor_names()},
    }


def _describe_tensor(trial, name):
    tensor = trial.tensor(name)
    records = [
        {
            "step": step,
            "mode": trial.mode(step).name,
            "mode_step": trial.mode_step(step),
            "worker": worker,
            "shape": _or_none(list, tensor.shape, step, worker),
            "value": _or_none(_summary, tensor.value, step, worker),
            "reductions": {
                "abs_" * absolute + op: _summary(value)
                for (op, absolute), value in tensor.reduction_values(step, worker=worker).items()
            },
        }
        for step in tensor.steps()
        for worker in tensor.workers(step)
    ]
    return {"steps": {mode.name: tensor.steps(mode) for mode in modes}, "records": records}


def _or_none(convert, read, step, worker):
    try:
        return convert(read(step, worker=worker))
    except TensorUnavailableForStep:
        return None


def _summary(array):
    summary = {
        "dtype": "str" if array.dtype.kind in "USO" else array.dtype.name,
        "shape": list(array.shape),
        "head": [_plain(item) for item in array.reshape(-1)[:6].tolist()],
    }
    if array.dtype.kind in "biuf":
        wide = array.astype(np.float64)
        summary.update(sum=_plain(float(wide.sum())), abs_sum=_plain(float(np.abs(wide).sum())))
    return summary


def _plain(item):
    if isinstance(item, complex):
        return [_plain(item.real), _plain(item.imag)]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def _facts(described):
    facts = {"workers": described["workers"], "modes": described["modes"]}
    facts.update({f"steps {mode}": steps for mode, steps in described["steps"].items()})
    for name, members in described["collections"].items():
        facts[f"collection {name} exists"] = True
        facts.update({f"collection {name} has {member}": True for member in members})
    for name, tensor in described["tensors"].items():
        facts.update({f"tensor {name} steps {m}": steps for m, steps in tensor["steps"].items()})
        for record in tensor["records"]:
            where = f"tensor {name} step {record['step']} {record['worker']}"
            facts.update({f"{where} {key}": record[key] for key in ("mode", "mode_step", "shape")})
            summaries = {f"reduction {op}": s for op, s in record["reductions"].items()}
            for what, summary in {"value": record["value"] or {}, **summaries}.items():
                facts.update({f"{where} {what} {key}": item for key, item in summary.items()})
    return facts


def _close(got, wanted, rtol, atol):
    if isinstance(got, list) and isinstance(wanted, list):
        pairs = zip(got, wanted, strict=False)
        return len(got) == len(wanted) and all(_close(a, b, rtol, atol) for a, b in pairs)
    if isinstance(got, float) and isinstance(wanted, float):
        return abs(got - wanted) <= atol + rtol * abs(wanted)
    return got == wanted
