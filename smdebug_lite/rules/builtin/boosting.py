"""Rules on tensors that are named as smdebug's XGBoost hook names them."""

from __future__ import annotations

import math

import numpy as np

from smdebug_lite.rules.builtin.base import TensorRule
from smdebug_lite.rules.builtin.pages import TO_OTHER_FILE, PageWriter, folder_of
from smdebug_lite.rules.findings import Finding
from smdebug_lite.rules.parameters import count, number, patterns
from smdebug_lite.rules.saved import Saved

_IMPORTANCE = "feature_importance/weight/"
_HYPERPARAMETER = "hyperparameters/"
_TOP_FEATURES = 5


class _BoostingRule(TensorRule):
    def collections(self) -> dict[str, dict[str, str]]:
        return {}  # The XGBoost hook is smdebug's, and ours could fill none of these.


class FeatureImportanceOverweight(_BoostingRule):
    """The `nfeatures` most important features hold over `threshold` of all importance."""

    threshold: float = number(0.8, "The largest share that passes.", high=1)
    nfeatures: int = count(3, "How many features to add up.")
    tensor_regex: list[str] = patterns(
        ".*feature_importance/weight", "Patterns of the importances."
    )

    subject = "feature importance"
    to_save = "Record with XGBoost's hook and include_collections=['feature_importance']."
    advice = (
        "Check whether these features leak the label. If not, lower colsample_bytree so that "
        "others get used."
    )

    def set_up(self) -> None:
        super().set_up()
        self._found: dict[str, list[tuple[float, str, Saved]]] = {}

    def selection(self) -> tuple[list[str], list[str]]:
        return [], self.tensor_regex

    def look(self, tensor: Saved) -> None:
        if (flat := tensor.flat) is None:
            return self.without_value(tensor)
        self.judged(tensor)
        feature = tensor.name.rpartition("/")[2]
        self._found.setdefault(tensor.worker, []).extend(
            (value, feature if flat.size == 1 else f"{feature}[{position}]", tensor)
            for position, value in enumerate(flat.tolist())
        )

    def end_step(self, step: int) -> None:
        found, self._found = self._found, {}
        for features in found.values():
            top = sorted(features, key=lambda feature: -feature[0])[: self.nfeatures]
            total = sum(feature[0] for feature in features)
            if total > 0 and (share := sum(feature[0] for feature in top) / total) > self.threshold:
                listed = [feature[1] for feature in top]
                message = (
                    f"Of {len(features)} features in use, {', '.join(listed)} hold {share:.1%} of "
                    f"the importance, above {self.threshold:.1%}."
                )
                self.suspect(top[0][2], message, share=share, features=listed)


class TreeDepth(_BoostingRule):
    """The trees that were added since the previous saved step are all shallower than `depth`."""

    depth: int = count(4, "The depth that the deepest new tree must reach.")

    subject = "tree table"
    to_save = "Record with XGBoost's hook and include_collections=['trees']."
    advice = (
        "Further splits no longer pay: stop earlier, or lower gamma and min_child_weight. Check "
        "that max_depth is not below the rule's depth."
    )

    def set_up(self) -> None:
        super().set_up()
        self._found: dict[str, dict[str, Saved]] = {}
        self._last_tree: dict[str, float] = {}

    def selection(self) -> tuple[list[str], list[str]]:
        return [], ["^trees/(Node|Tree)$"]

    def look(self, tensor: Saved) -> None:
        self._found.setdefault(tensor.worker, {})[tensor.name] = tensor

    def end_step(self, step: int) -> None:
        found, self._found = self._found, {}
        for worker, columns in found.items():
            tensor, trees = columns.get("trees/Node"), columns.get("trees/Tree")
            if tensor is None or (nodes := tensor.flat) is None:
                continue
            if trees and trees.flat is not None and trees.flat.size == nodes.size:
                nodes = nodes[trees.flat > self._last_tree.get(worker, -1)]
                self._last_tree[worker] = float(trees.flat.max())
            if nodes.size:
                self.judged(tensor)
                largest = int(np.max(nodes))
                if (depth := int(math.log2(largest + 1))) < self.depth:
                    message = (
                        f"The newest trees reach a depth of {depth} (largest node id {largest}), "
                        f"below {self.depth}."
                    )
                    self.suspect(tensor, message, depth=depth, largest_node=largest)


class CreateXgboostReport(_BoostingRule):
    """Never fires: writes the report, with the metrics, top features and hyperparameters."""

    subject = "metric, feature importance or hyperparameter"
    to_save = (
        "Record with XGBoost's hook and include_collections=['metrics', 'feature_importance', "
        "'hyperparameters']."
    )

    def set_up(self) -> None:
        super().set_up()
        self._latest: dict[str, dict[str, object]] = {"metrics": {}, "hyperparameters": {}}
        self._importances: dict[str, float] = {}
        self._round = -1
        self._writer = PageWriter()

    def selection(self) -> tuple[list[str], list[str]]:
        return ["metrics"], [f"^{_IMPORTANCE}", f"^{_HYPERPARAMETER}"]

    def look(self, tensor: Saved) -> None:
        if (value := tensor.value) is None or value.size != 1:
            return
        self._round, item = tensor.at.step, value.item()
        if tensor.name.startswith(_IMPORTANCE):
            self._importances[tensor.name.removeprefix(_IMPORTANCE)] = item
        elif tensor.name.startswith(_HYPERPARAMETER):
            self._latest["hyperparameters"][tensor.name.removeprefix(_HYPERPARAMETER)] = item
        elif not isinstance(item, str | bytes):
            self._latest["metrics"][tensor.name] = item

    def caught_up(self) -> None:
        if self._round >= 0 and self._writer.is_due(self.source):
            self._writer.refresh(self.source, self._key())

    def conclude(self) -> Finding:
        if self._round < 0:
            return self.lacks(f"The run has no {self.subject}.", self.to_save)
        top = dict(sorted(self._importances.items(), key=lambda item: -item[1])[:_TOP_FEATURES])
        message = f"The last saved round is {self._round}."
        for title, values in (("Metrics", self._latest["metrics"]), ("Top features", top)):
            if values:
                message += f" {title}: {', '.join(f'{k} {v:.4g}' for k, v in values.items())}."
        if problem := self._writer.finish(self.source, self._key()):
            return self.lacks(f"{problem} {message}", TO_OTHER_FILE)
        path = self.source.store.path(self._key())
        evidence = {"last_round": self._round, "top_features": top, "report": path}
        return self.passes(f"{message} The report is in {path}.", **evidence, **self._latest)

    def _key(self) -> str:
        return f"{folder_of(self.name)}/xgboost_report.html"
