"""Real boosted trees, saved under the names of smdebug's XGBoost hook."""

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import confusion_matrix

from smdebug_lite import SaveConfig
from smdebug_lite.pytorch import Hook
from smdebug_lite.report import Report
from smdebug_lite.rules import CreateXgboostReport, invoke_rule
from smdebug_lite.trials import create_trial
from tests.report.pages import blocks, rows
from tests.rules.jobs import fired, passed, record

X = np.random.default_rng(0).normal(size=(600, 8))
SPREAD = X.sum(axis=1) > 0


def boost(run, y, depths):
    """One round for each depth. Returns each round's predictions."""
    model, predictions = (
        GradientBoostingClassifier(warm_start=True, learning_rate=1, random_state=0),
        [],
    )
    with Hook(run, save_config=SaveConfig(save_interval=1)) as hook:
        for rounds, depth in enumerate(depths, 1):
            model.set_params(n_estimators=rounds, max_depth=depth).fit(X, y)
            predictions.append(model.predict_proba(X)[:, 1])
            sizes = [tree.tree_.node_count for (tree,) in model.estimators_]
            hook.mark_step()
            hook.save_tensor("labels", y.astype(np.float32), "labels")
            hook.save_tensor("predictions", predictions[-1], "predictions")
            hook.save_tensor("train-error", 1 - model.score(X, y), "metrics")
            hook.save_tensor("hyperparameters/max_depth", depth, "hyperparameters")
            hook.save_tensor("trees/Tree", np.repeat(range(rounds), sizes), "trees")
            hook.save_tensor("trees/Node", np.concatenate([range(n) for n in sizes]), "trees")
            for feature, share in enumerate(model.feature_importances_):
                hook.save_tensor(
                    f"feature_importance/weight/f{feature}", share, "feature_importance"
                )
    return model, predictions


def test_a_healthy_model_passes_and_is_summed_up(run):
    model, _ = boost(run, SPREAD, [12, 12, 12])
    for rule in ("Confusion", "FeatureImportanceOverweight", "TreeDepth", "ClassImbalance"):
        passed(run, rule)
    evidence = passed(run, "CreateXgboostReport").evidence
    assert evidence["metrics"] == {"train-error": 1 - model.score(X, SPREAD)}
    assert next(iter(evidence["top_features"])) == f"f{model.feature_importances_.argmax()}"
    assert evidence["hyperparameters"] == {"max_depth": 12}
    page = run / "rule-output" / "CreateXgboostReport" / "xgboost_report.html"
    assert evidence["report"] == str(page) and "Feature importance: weight" in page.read_text()
    shown = blocks(Report(run))
    importances = {
        name: row["Value"] for name, row in rows(shown["Feature importance: weight"]).items()
    }
    assert importances == {f"f{n}": share for n, share in enumerate(model.feature_importances_)}
    assert shown["Hyperparameters"].rows == [("max_depth", 12)]
    assert shown["error"].curves[0].values[-1] == 1 - model.score(X, SPREAD)
    page.unlink()
    invoke_rule(CreateXgboostReport(create_trial(run)))
    assert page.exists()


def test_a_feature_that_leaks_the_label(run):
    boost(run, X[:, 5] > 0, [4, 4])
    evidence = fired(run, "FeatureImportanceOverweight", 0, "feature_importance/weight/f5")
    assert evidence["share"] == pytest.approx(1)


def test_trees_that_turn_shallow(run):
    boost(run, SPREAD, [6, 6, 2, 2])
    assert fired(run, "TreeDepth", 2, "trees/Node")["depth"] == 2


def test_confusion_on_the_diagonal(run):
    _, predictions = boost(run, SPREAD, [1, 1])
    recalls = confusion_matrix(SPREAD, predictions[0] > 0.5, normalize="true").diagonal()
    evidence = fired(run, "Confusion", 0, "labels")
    assert (evidence["label"], evidence["share"]) == (
        recalls.argmin(),
        pytest.approx(recalls.min()),
    )


def test_confusion_off_the_diagonal(run):
    labels = np.repeat([0, 1, 2], [100, 10, 50])
    confused = np.where(np.arange(160) < 5, 1, labels)
    record(run, [{"labels": labels, "predictions": np.eye(3)[p]} for p in (labels, confused)])
    evidence = fired(run, "Confusion", 1, "labels")
    assert (evidence["label"], evidence["prediction"], evidence["share"]) == (0, 1, 5 / 15)
