"""scikit-learn's estimator checks."""

import functools

import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_corel as kc
from keras_corel.encoders.fitters import MetricFitter

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating samples changes the folds.",
    "check_sample_weight_equivalence_on_sparse_data": "Repeating samples changes the folds.",
    "check_methods_sample_order_invariance": "float32 rounding can depend on the sample order.",
    "check_methods_subset_invariance": "float32 rounding can depend on the batch size.",
}


def get_expected_failures(estimator):
    if isinstance(estimator, kc.SemiSupervisedCorelClassifier):
        return EXPECTED_FAILURES | {"check_classifiers_classes": "It uses -1 as a class."}
    return EXPECTED_FAILURES


@pytest.mark.many_traces
@parametrize_with_checks(
    [kc.CorelClassifier(), kc.SemiSupervisedCorelClassifier()],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.usefixtures("few_features")
def test_estimator_check(estimator, check, monkeypatch):
    monkeypatch.setattr(MetricFitter, "max_holdout_count", 1)  # The checks fit hundreds of models.
    if "sparse" in repr(check):  # Sparse input selects the network encoder.
        encoder = functools.partial(kc.build_encoder, widths=[4])
        estimator = clone(estimator).set_params(encoder=encoder, epochs=1)
    check(estimator)
