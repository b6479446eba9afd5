import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import sufl_jax as sufl
from sufl_jax.classifiers.weights import compute_weights
from sufl_jax.core.splits import encode_labels


@pytest.mark.parametrize("fit", [sufl.fit_ridge, sufl.fit_svm, sufl.fit_kernel])
def test_classifiers_reject_continuous_targets(rng, fit):
    with pytest.raises(ValueError, match=r"continuous targets.*transformer.*regressor"):
        fit(rng.normal(size=(300, 2)), rng.normal(size=300))


def test_rounded_integer_and_text_targets_are_continuous(rng):
    values = rng.normal(size=3000)
    text = values.round(2).astype(str)
    comma_text = np.char.replace(text, ".", ",")
    for labels in (values[:12], values.round(1), text, comma_text, load_diabetes().target):
        with pytest.raises(ValueError, match="continuous targets"):
            encode_labels(labels, len(labels))


def test_command_rejects_continuous_label_column(command, tmp_path, rng):
    pd.DataFrame(rng.normal(size=(60, 2)), columns=["x", "y"]).to_csv(
        path := tmp_path / "t.csv", index=False
    )
    for arguments in (["fit", "--out", tmp_path / "m.sufl"], ["run"], ["run", "--cv", 3]):
        status, _, errors = command(arguments[0], path, "--label", "y", *arguments[1:])
        assert status != 0 and "regressor" in errors


@pytest.mark.parametrize(
    "labels",
    [[0.5, 1.0, 1.5], np.arange(300.0), np.arange(0, 900, 9).repeat(2), np.r_[0:15:0.5].repeat(5)],
)
def test_numeric_classes_are_accepted(labels):
    assert np.array_equal(encode_labels(labels, len(labels))[0], np.unique(labels))


@pytest.mark.parametrize("class_weight", [{0: 1, 1: 2}, {1.0: 2}, {True: 2}, {0: 1, 1: 2, 7: 5}])
@pytest.mark.parametrize("dtype", [float, "f4", bool, "Int64", "Float64", "boolean", str])
def test_class_weight_keys_match_labels_by_value(dtype, class_weight):
    classes, targets = encode_labels(pd.Series([0, 1, 1]).astype(dtype), 3)
    assert compute_weights(classes, targets, class_weight, None)[1].tolist() == [1, 2]


def test_class_weight_keys_match_text_first_and_reject_misspellings():
    classes, targets = encode_labels(["01", "1", "cat"], 3)
    assert compute_weights(classes, targets, {"01": 2, 1: 3}, None)[1].tolist() == [2, 3, 1]
    with pytest.raises(ValueError, match="'cta'"):
        compute_weights(classes, targets, {"cta": 2}, None)
