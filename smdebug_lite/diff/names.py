"""Which name in B stands for a name in A, and which renames would pair more of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import cached_property

from smdebug_lite.core.values import closest
from smdebug_lite.core.vitals import PARAMETERS
from smdebug_lite.diff.order import Parsed, Stage
from smdebug_lite.diff.sides import Side
from smdebug_lite.exceptions import SMDebugValueError

_LATER_OF_SEVERAL = re.compile(r"(_(in|out)put|/(in|out)puts)_[1-9]\d*$")
_NUMBERED = re.compile(r"(.+?)(?:_([1-9]\d{0,8}))?", re.DOTALL)


class Pairing:
    """`tensors` and `layers` map A's names to B's: of tensors and scalars, and in the vitals."""

    def __init__(self, a: Side, b: Side, rename: Mapping[str, str]) -> None:
        self._a, self._b, self._rename = a, b, dict(rename)
        self._used: set[str] = set()
        choices = "|".join(map(re.escape, sorted(rename, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![^./])(?:{choices})(?![^./:])")
        self._roots = _pair_roots(a, b)
        self._numbers = _pair_numbers(*(_keras_layers(side) for side in (a, b)))
        self.tensors = self._pair(a.names, b.names, self._candidates)
        self.layers = self._pair(a.layers(), set(b.layers()), self._paths)
        self.lined_up = {
            old: new for old, new in (self._roots | self._numbers).items() if old not in rename
        }
        self._pair_losses()
        self._unpair_shifted()
        if unused := [old for old in rename if old not in self._used]:
            old = unused[0]
            known = {*a.roots, *a.names, *(a.parse(name).layer for name in a.names), *a.layers()}
            raise SMDebugValueError(
                f"Cannot rename {old!r:.80}: no name in A has such a part.{closest(old, known)} "
                "Give A's name first, as in fc1=encoder.0."
            )

    def unpaired(self) -> tuple[list[str], list[str]]:
        """The names that only A has, and those that only B has, in the order of execution."""
        a, b = ([name for name, _ in entries] for entries in self._unpaired)
        return a, b

    def unmatched_parameters(self) -> list[str]:
        """Parameters of one model that the other run would have recorded, had it had them."""
        found = []
        only_a, only_b = self.unpaired()
        for side, other, names in ((self._a, self._b, only_a), (self._b, self._a, only_b)):
            listed = set(side.vitals(PARAMETERS).layers)
            kinds = [c for c in ("weights", "biases") if _saves_all(other, c)]
            parameters = side.parameters() if kinds else set()
            found += [
                name
                for name in names
                if name in listed or (name in parameters and side.source.in_collection(name, kinds))
            ]
        return found

    def suggestions(self) -> dict[str, str]:
        """Renames for layers that only one run has, which have the same tensors in like order."""
        groups = []
        sides = (self._a, self._b)
        for side, entries, paired in zip(sides, self._unpaired, self._paired(), strict=True):
            known = {side.parse(name).layer for name in paired} | set(side.roots)
            leaves: dict[str, set[str]] = {}
            for name, parsed in entries:
                layer = parsed.layer or name
                if layer not in known and (parsed.layer or side.stage(name) is not Stage.WEIGHTS):
                    leaf = parsed.path[len(layer) :] + parsed.after
                    leaves.setdefault(layer, set()).add(leaf)
            groups.append(leaves)
        # A tensor that only one run saves of its layers tells nothing.
        shared = set().union(*groups[0].values()) & set().union(*groups[1].values())
        kinds = [{k: frozenset(v & shared) for k, v in g.items() if v & shared} for g in groups]
        olds, news = map(list, kinds)
        of_a, of_b = (list(kind.values()) for kind in kinds)
        matcher = SequenceMatcher(None, of_a, of_b, autojunk=False)
        pairs: dict[str, str] = {}
        for i, j, count in matcher.get_matching_blocks():
            pairs.update(zip(olds[i : i + count], news[j : j + count], strict=True))
        settled = {self._a.parse(name).layer for name in self._paired()[0]}
        return _shortened({old: new for old, new in pairs.items() if old != new}, settled)

    def _paired(self) -> tuple[set[str], set[str]]:
        return {*self.tensors, *self.layers}, {*self.tensors.values(), *self.layers.values()}

    @cached_property
    def _unpaired(self) -> list[list[tuple[str, Parsed]]]:
        both_have_layers = self._a.layers() and self._b.layers()
        found = []
        for side, paired in zip((self._a, self._b), self._paired(), strict=True):
            names = side.names_in_order() if side.names - paired else []
            entries = {name: side.parse(name) for name in names}
            parameters = set(side.vitals(PARAMETERS).layers)
            for name in side.layers() if both_have_layers else ():
                entries[name] = Parsed("", name, "" if name in parameters else "/outputs")
            found.append([entry for entry in entries.items() if entry[0] not in paired])
        return found

    def _pair(
        self, olds: Iterable[str], news: Collection[str], candidates: Callable[[str], Iterable[str]]
    ) -> dict[str, str]:
        """A name of B's goes to one that was renamed to it, before one that is spelt the same."""
        found = {old: [new for new in candidates(old) if new in news] for old in sorted(olds)}
        taken: dict[str, str] = {}
        for old in sorted(found, key=lambda old: found[old][:1] == [old]):
            if found[old]:
                taken.setdefault(found[old][0], old)
        return {old: new for new, old in taken.items()}

    def _candidates(self, name: str) -> Iterator[str]:
        if name in self._rename:
            self._used.add(name)
            yield self._rename[name]
        before, path, after = parsed = self._a.parse(name)
        for root in self._a.roots:
            if before.endswith(f"{root}_") or (parsed.is_activation and path == root):
                self._used.add(root)
                new = self._rename.get(root) or self._roots.get(root, root)
                before = before and f"{before.removesuffix(f'{root}_')}{new}_"
                path = path if before else new
                break
        for candidate in self._paths(path):
            if "/weights/" in before:  # Led by the outermost layer.
                before = f"{candidate.partition('/')[0]}/weights/"
            yield before + candidate + after

    def _paths(self, path: str) -> list[str]:
        """A layer's name may also be a part of another's, which is not meant."""

        def renamed(match: re.Match[str]) -> str:
            self._used.add(match[0])
            return self._rename[match[0]]

        paths = [path]
        if match := self._pattern.search(path):
            leading = [renamed(match) + path[match.end() :]] if not match.start() else []
            paths = [self._pattern.sub(renamed, path), *leading, path]
        if self._numbers:
            paths = [
                "/".join(self._numbers.get(p, p) if p in path.split("/") else p for p in parts)
                for parts in (candidate.split("/") for candidate in paths)
            ]
        return paths

    def _unpair_shifted(self) -> None:
        """A layer's inputs and outputs are numbered. With one more, only the first is sure."""

        def counts(side: Side) -> Counter[str]:
            return Counter(name.rpartition("_")[0] for name in side.names)

        in_a, in_b = counts(self._a), counts(self._b)
        for old, new in list(self.tensors.items()):
            if _LATER_OF_SEVERAL.search(old) and old not in self._rename:
                stems = old.rpartition("_")[0], new.rpartition("_")[0]
                saves_all = f"{stems[0]}_0" in self.tensors
                if saves_all and in_a[stems[0]] != in_b[stems[1]]:
                    del self.tensors[old]

    def _pair_losses(self) -> None:
        """A loss is named after its class or function. If each run has one left, they are one."""
        left = [
            [n for n in side.names - paired if side.stage(n) is Stage.LOSS]
            for side, paired in zip((self._a, self._b), self._paired(), strict=True)
        ]
        if all(len(names) == 1 and names[0].endswith("_output_0") for names in left):
            old, new = (names[0].removesuffix("_output_0") for names in left)
            self.lined_up[old] = new
            for name in self._a.names - self.tensors.keys():
                _, path, after = self._a.parse(name)
                if path == old and new + after in self._b.names:
                    self.tensors[name] = new + after


def _saves_all(side: Side, collection: str) -> bool:
    known = side.run.job.collections.get(collection)
    members = set(filter(side.wants, known.tensor_names)) if known else set()
    return bool(members) and members <= side.names


def _pair_roots(a: Side, b: Side) -> dict[str, str]:
    """Each class that only A has goes with the one of B's that has most of its parameters."""

    def contents(side: Side, other: Side) -> dict[str, set[str]]:
        names = [name.rpartition("/")[2] for name in side.names]
        return {
            root: {name[len(root) :] for name in names if name.startswith(f"{root}_")}
            for root in side.roots
            if root not in other.roots
        }

    olds, news, pairs = contents(a, b), contents(b, a), {}
    alone = len(olds) == len(news) == 1
    while olds and news:
        shared, old, new = max((len(olds[o] & news[n]), o, n) for o in olds for n in news)
        if not (shared or alone):
            break
        pairs[old] = new
        del olds[old], news[new]
    return pairs


def _keras_layers(side: Side) -> set[str]:
    paths = (side.parse(name) for name in side.names if "/" in name)
    layers = {p.layer for p in paths if p.after and not p.after.startswith("_")}
    if any("/" in name for name in side.vitals(PARAMETERS).layers):
        parameters = set(side.vitals(PARAMETERS).layers)
        layers.update(n.rpartition("/")[0] if n in parameters else n for n in side.layers())
    return {part for layer in layers for part in layer.split("/") if part}


def _pair_numbers(olds: set[str], news: set[str]) -> dict[str, str]:
    """Keras numbers unnamed layers on from model to model: `dense` may be `dense_2` next time."""

    def by_stem(layers: set[str]) -> dict[str, dict[int, str]]:
        stems: dict[str, dict[int, str]] = {}
        for match in filter(None, map(_NUMBERED.fullmatch, layers)):
            stems.setdefault(match[1], {})[int(match[2] or 0)] = match[0]
        return stems

    pairs, others = {}, by_stem(news)
    for stem, own in sorted(by_stem(olds).items()):
        if len(own) == len(other := others.get(stem, {})):
            shift = min(other) - min(own)
            if shift and all(number + shift in other for number in own):
                pairs.update({own[number]: other[number + shift] for number in sorted(own)})
    return pairs


def _shortened(pairs: dict[str, str], settled: set[str]) -> dict[str, str]:
    """One rename of a block, in place of one for each layer in it, where that does the same."""
    blocks: dict[str, str] = {}
    for old, new in pairs.items():
        olds, news = re.split(r"(?=[./])", old), re.split(r"(?=[./])", new)
        while min(len(olds), len(news)) > 1 and olds[-1] == news[-1]:
            olds, news = olds[:-1], news[:-1]
        block, target = "".join(olds), "".join(news)
        inside = (f"{block}.", f"{block}/")
        if block not in blocks and all(
            pairs.get(layer) == target + layer[len(block) :]
            for layer in (*pairs, *settled)
            if layer == block or layer.startswith(inside)
        ):
            blocks[block] = target
        if blocks.get(block) != target:
            blocks[old] = new
    return blocks
