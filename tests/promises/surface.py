"""The public surface as lines of text: names, signatures, flags, rules' parameters and variables.

surface.txt pins smdebug's names, and those of ours that the user docs show.
`python -m tests.promises.surface` adds what the docs have begun to show. No line is ever taken
out, unless its successor accepts all that it did.
"""

import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

from smdebug_lite.aliases import ALIASES
from smdebug_lite.cli import program
from smdebug_lite.core import environment
from smdebug_lite.core.vitals import ActivationVitals, Incident, ParameterVitals, StepVitals
from smdebug_lite.rules.catalog import BUILT_IN

PINNED = Path(__file__).with_name("surface.txt")

# A module with no `__all__` offers the classes and functions that it defines.
MODULES = """
    . cli core.collection core.modes core.reduction_config core.save_config
    debugger debugger.rule_configs diff exceptions profiler
    pytorch report rules tensorflow trainers.huggingface trainers.lightning
    trainers.pytorch_lightning trials
""".split()  # noqa: SIM905
# What is reached through another name: the options of `watch`, and what its calls give or raise.
INDIRECT = {
    "capture.flight.flight": "FlightOptions",
    "capture.stopping": "TrainingStopped",
    "profiler.trial": "ProfilerTrial",
    "trials.vitals": "Vitals",
}
ROOT = Path(__file__).parents[2]
USER_DOCS = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/how-it-works.md"}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("smdebug_lite")


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name[0] != "_"]
    text = str(found.replace(parameters=plain, return_annotation=found.empty))
    return re.sub(r"<(\w+\.\w+): \S+>", r"\1", re.sub(r" at 0x\w+", "", text))


def members(kind, described):
    """Of a class of ours and of its bases, as far as they are not yet among the `described`."""
    if is_ours(kind.__init__) and not issubclass(kind, enum.Enum):
        yield signature(kind.__init__)
    for base in [base for base in kind.__mro__ if is_ours(base) and base not in described]:
        described.add(base)
        yield from (f".{name}" for name in inspect.get_annotations(base) if name[0] != "_")
        for name in vars(base):
            if name[0] != "_":
                member = inspect.getattr_static(kind, name)
                member = getattr(member, "__func__", member)
                yield f".{name}{signature(member) if inspect.isfunction(member) else ''}"


def exported():
    for name in (*MODULES, *ALIASES, *INDIRECT):
        module = import_module(f"smdebug_lite.{name}".rstrip("."))
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        names = INDIRECT[name].split() if name in INDIRECT else getattr(module, "__all__", own)
        for each in names:
            if not re.match("_[^_]", each):
                yield f"{name}.{each}".lstrip("."), getattr(module, each)


def lines():
    described, seen = set(), set()
    for path, thing in exported():
        yield path + (signature(thing) if inspect.isfunction(thing) else "")
        if inspect.isclass(thing) and thing not in seen:
            seen.add(thing)
            yield from (path + member for member in members(thing, described))
    for name, command in program.commands.items():
        for parameter in command.params:
            flags = "/".join(parameter.opts) + "..." * (parameter.multiple or parameter.nargs < 0)
            yield f"$ {name} {flags}{' (flag)' * getattr(parameter, 'is_flag', False)}"
    for name, rule in BUILT_IN.items():
        yield from (f"rule {name}:{parameter}" for parameter in ("", *rule.parameters()))
    for table in (StepVitals, ParameterVitals, ActivationVitals):
        yield from (f"column {table.__name__}.{column}" for column in table._fields)
    yield from (f"Incident{member}" for member in members(Incident, described))
    yield from (f"${v}" for v in vars(environment).values() if re.fullmatch("SM[A-Z_]+", str(v)))


def name_in(line):
    return re.findall(r"[\w-]+", line.partition("(")[0])[-1]


def shown():
    """The lines whose names stand in the user docs."""
    words = {word for page in USER_DOCS for word in re.findall(r"[\w-]+", page.read_text())}
    return {line for line in lines() if name_in(line) in words}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned(), *shown()})))
