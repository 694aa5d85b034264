"""The manual's pages, taken apart: code blocks, command lines, links and headings."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from itertools import takewhile

from tests.scripts import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PROGRAM = ("smdebug-lite", "smdebug_lite")  # The second follows `-m`.


@dataclass
class Block:
    language: str
    line: int
    text: str


@dataclass
class Command:
    """A call of our program: its arguments, the variables set for it, and the output quoted."""

    arguments: list
    variables: dict
    output: str

    def __str__(self):
        return shlex.join(self.arguments)


def blocks(text):
    return [
        Block(found[1], text.count("\n", 0, found.start(2)), textwrap.dedent(found[2]))
        for found in FENCE.finditer(text)
    ]


def commands(text):
    for block in blocks(text):
        lines = block.text.replace("\\\n", " ")
        if block.language == "console":
            entries = [each.partition("\n")[::2] for each in re.split(r"(?m)^\$ ", lines)]
        else:
            entries = [(line, "") for line in lines.splitlines() if block.language == "sh"]
        for line, output in entries:
            words = shlex.split(line, comments=True)
            before = list(takewhile(lambda word: word not in PROGRAM, words))
            if before != words:
                variables = dict(word.split("=", 1) for word in before if "=" in word)
                arguments = [word for word in words[len(before) + 1 :] if word != "[OPTIONS]"]
                yield Command(arguments, variables, output)


def prose(text):
    return FENCE.sub("", text)


def links(text):
    """The relative ones."""
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(text))
    return [target for target in targets if not re.match("https?://", target)]


def anchors(text):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unmatched(quoted, printed):
    """The stretches of quoted output, between its `...`, that were not printed.

    Numbers, which vary with the machine, and line breaks make no difference.
    """

    def plain(text):
        return " ".join(re.sub(r"-?\d([\d,.]*\d)?(e[-+]\d+)?", "0", text).split())

    return [part for part in quoted.split("...") if plain(part) not in plain(printed)]
