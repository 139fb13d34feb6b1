"""The scikit-learn estimator `suel.SUEL`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import suel

rng = np.random.default_rng(0)
LABELS = rng.integers(2, size=500)
FRAME = pd.DataFrame(
    LABELS[:, None] * np.linspace(0.5, 2, 6) + rng.normal(size=(500, 6)), columns=list("abcdef")
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@estimator_checks.parametrize_with_checks([suel.SUEL()])
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_scikit_learn_feature_name_check(check):
    check("SUEL", suel.SUEL())


def test_estimator_matches_fit():
    options = {"method": "mf", "directions": {"a": 1}}
    estimator = suel.SUEL(scaling="rank", **options).fit(FRAME, 1 - LABELS)
    model = suel.fit(FRAME, transform="rank", **options)
    assert list(estimator.feature_names_in_) == list(estimator.model_.weights) == list("abcdef")
    np.testing.assert_allclose(estimator.weights_, list(model.weights.values()))
    np.testing.assert_allclose(estimator.decision_function(FRAME), model.score(FRAME))


def test_pipeline_classifies_rows_with_missing_scores():
    frame = FRAME.mask(np.random.default_rng(1).random(FRAME.shape) < 0.1)
    frame.iloc[0] = np.nan
    pipeline = make_pipeline(suel.SUEL(), LogisticRegression())
    assert cross_val_score(pipeline, frame, LABELS, scoring="roc_auc", cv=3).min() > 0.95


def test_labels_determine_the_sign():
    labels = np.where(np.arange(500) < 80, LABELS, np.nan)
    assert (suel.SUEL().fit(-FRAME, labels=labels).weights_ < 0).all()


def test_two_columns_get_equal_weights_and_a_warning():
    with pytest.warns(UserWarning, match="Fewer than three"):
        first_weight, second_weight = suel.SUEL().fit(FRAME[["a", "f"]]).weights_
    assert first_weight == pytest.approx(second_weight)
