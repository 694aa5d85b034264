"""The public surface as lines of text: names, signatures, flags, rules' parameters and variables.

`python -m tests.promises.surface` adds what is new to surface.txt. No line is ever taken out,
unless its successor accepts all that it did.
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
    . cli core.collection core.collection_manager core.modes core.reduction_config core.save_config
    debugger debugger.rule_configs diff exceptions profiler profiler.profiler_config_parser
    profiler.utils pytorch report rules tensorflow trainers.huggingface trainers.lightning
    trainers.pytorch_lightning trials
""".split()  # noqa: SIM905
# What is reached through another name: the options of `watch`, and what its calls give or raise.
INDIRECT = {
    "capture.flight.watching": "Watching",
    "capture.stopping": "TrainingStopped",
    "profiler.trial": "ProfilerTrial",
    "pytorch.watching": "Watcher",
    "trials.vitals": "Vitals",
}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("smdebug_lite")


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=plain, return_annotation=found.empty))
    return re.sub(r"<(\w+\.\w+): \S+>", r"\1", re.sub(r" at 0x\w+", "", text))


def members(kind):
    """Of a class of ours, also those that it inherits from another of ours."""
    for base in filter(is_ours, kind.__mro__):
        yield from (f".{name}" for name in inspect.get_annotations(base) if name[0] != "_")
        for name in vars(base):
            if name == "__init__" and not issubclass(kind, enum.Enum):
                yield signature(kind.__init__)
            elif name[0] != "_":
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
    described = set()
    for path, thing in exported():
        yield path + (signature(thing) if inspect.isfunction(thing) else "")
        if inspect.isclass(thing) and thing not in described:
            described.add(thing)
            yield from (path + member for member in members(thing))
    for name, command in program.commands.items():
        for parameter in command.params:
            flags = "/".join(parameter.opts) + "..." * (parameter.multiple or parameter.nargs < 0)
            yield f"$ {name} {flags}{' (flag)' * getattr(parameter, 'is_flag', False)}"
    for name, rule in BUILT_IN.items():
        yield from (f"rule {name}:{parameter}" for parameter in ("", *rule.parameters()))
    for table in (StepVitals, ParameterVitals, ActivationVitals):
        yield from (f"column {table.__name__}.{column}" for column in table._fields)
    yield from (f"Incident{member}" for member in members(Incident))
    yield from (f"${v}" for v in vars(environment).values() if re.fullmatch("SM[A-Z_]+", str(v)))


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned(), *lines()})))
