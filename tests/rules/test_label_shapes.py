import numpy as np
import pytest

from tests.rules.jobs import passed, record


@pytest.mark.parametrize("class_axis", [1, -1])
def test_scores_per_pixel_where_an_image_has_as_many_columns_as_classes(run, class_axis):
    labels = np.random.default_rng(0).integers(0, 4, size=(2, 6, 4))
    scores = np.moveaxis(np.eye(4)[labels], -1, class_axis)
    passed(record(run, [{"labels": labels, "predictions": scores}]), "Confusion")
