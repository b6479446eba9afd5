"""Probabilities, novelty and path inputs of fitted and exported models."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import sufl_jax as sufl
from sufl_jax.classifiers.calibration import (
    ValidationScores,
    compute_calibration_error,
    fit_softmax,
)

FORMAT2_MODEL = Path(__file__).parents[1] / "released" / "format2" / "paper.sufl"
LAYER = {"learner": "random", "num_filters": 24, "C": 0.1}


@pytest.fixture(scope="module")
def without_fours(digits):
    mask = digits.y_train != 4
    return sufl.fit_model(jax.random.key(0), digits.x_train[mask], digits.y_train[mask], **LAYER)


def test_fit_softmax_recovers_inverse_temperature_and_offsets(rng):
    scores, log_class_weights = rng.normal(size=(20_000, 3)), np.array([1.0, 0, -1])
    logits = 2.5 * (scores + 0.3 * log_class_weights)
    targets = (logits + rng.gumbel(size=scores.shape)).argmax(1)
    validation = ValidationScores(np.arange(20_000), scores)
    sharpness, offsets = fit_softmax(validation, targets, np.ones(20_000), log_class_weights)
    assert np.allclose([sharpness, *offsets], [2.5, 0.3, 0, -0.3], rtol=0.05)


def test_small_error_free_validation_set_limits_confidence():
    sharpness, _ = fit_softmax(ValidationScores(np.arange(8), np.eye(8)), np.arange(8), np.ones(8))
    assert scipy.special.softmax(sharpness * np.eye(8)[0])[0] == pytest.approx(0.9, abs=0.01)


def fit_logistic(features, labels):
    return LogisticRegression(alpha=10).fit(features, labels).decision_function


@pytest.mark.parametrize("classifier", ["svm", "ridge", fit_logistic])
def test_overfitted_model_is_calibrated_on_test_rows(key, rng, classifier):
    y = np.arange(5000) % 3
    x = rng.normal(size=(5000, 200)) + 0.12 * rng.normal(size=(3, 200))[y]
    model = sufl.fit_model(key, x[:1000], y[:1000], recipe="raw", classifier=classifier)
    labels, probabilities, novelty = model.answers(x[1000:])
    assert np.allclose(probabilities.sum(1), 1)
    assert np.array_equal(model.classes[probabilities.argmax(1)], model.predict(x[1000:]))
    assert compute_calibration_error(probabilities.max(1), labels == y[1000:]) < 0.06
    assert 0.02 < np.mean(novelty > 1) < 0.1


@pytest.mark.parametrize("classifier", ["svm", "ridge", "kernel"])
@pytest.mark.parametrize("separation", [0.0, 0.5])
def test_auto_balances_labels_and_keeps_the_class_prior(key, rng, classifier, separation):
    y = (np.arange(4000) % 100 < 3).astype(int)
    x = rng.normal(size=(4000, 8)) + separation * y[:, None]
    fit = partial(sufl.fit_model, key, x[:1000], y[:1000], classifier=classifier, recipe="auto")
    model, weighted = fit(learner="random"), fit(learner="random", class_weight="balanced")
    labels, probabilities, _ = model.answers(x[1000:])
    assert probabilities[:, 1].mean() == pytest.approx(0.03, abs=0.012)
    assert weighted.predict_proba(x[1000:])[:, 1].mean() > 0.15
    assert np.array_equal(labels, weighted.predict(x[1000:]))
    assert np.array_equal(labels, (probabilities * model.decision_weights).argmax(1))


def test_probabilities_are_traceable_with_string_labels(key, rng):
    x = rng.normal(size=(60, 3)).astype("f")
    model = sufl.fit_model(key, x, np.where(x[:, 0] > 0, "up", "down"), recipe="raw")
    assert np.allclose(jax.jit(model.predict_proba)(x), model.predict_proba(x), atol=1e-5)
    assert np.allclose(jax.jit(model.novelty)(x), model.novelty(x), atol=1e-4)
    gradient = jax.grad(lambda rows: model.predict_proba(rows)[0, 1])(np.zeros((1, 3), "f"))
    assert gradient[0, 0] > 3 * abs(gradient[0, 1:]).max()


def test_groups_prevent_leakage_into_confidence_and_novelty(key, rng):
    """Rows are correlated within a patient, and labels are unpredictable for a new patient."""
    patient = np.arange(800) // 10
    x, y = rng.normal(size=(80, 200))[patient] + 0.1 * rng.normal(size=(800, 200)), patient % 2
    options = {"recipe": "raw", "classifier": "ridge", "groups": patient[:400]}
    answers = sufl.fit_model(key, x[:400], y[:400], **options).answers(x[400:])
    assert answers.probabilities.max(1).mean() < 0.65
    assert np.mean(answers.novelty > 1) < 0.3


def test_unseen_class_and_constant_images_have_high_novelty_and_low_confidence(
    without_fours, digits
):
    _, probabilities, novelty = without_fours.answers(digits.x_test)
    unseen = digits.y_test == 4
    assert roc_auc_score(unseen, novelty) > 0.9
    assert probabilities[unseen].max(1).mean() < 0.75 < 0.9 < probabilities[~unseen].max(1).mean()
    constants = np.ones((3, 8, 8, 1), np.uint8) * np.uint8([0, 7, 16])[:, None, None, None]
    assert without_fours.novelty(constants).min() > 2
    assert without_fours.predict_proba(constants).max() < 0.2


def test_batch_size_changes_neither_compilation_nor_results(without_fours, digits, caplog):
    expected = without_fours.predict_proba(digits.x_test)
    with jax.log_compiles():
        for count in (1, 3, 70, 300):
            assert np.allclose(without_fours.predict_proba(digits.x_test[:count]), expected[:count])
    assert "Compiling" not in caplog.text


def test_loaded_model_predicts_identically_from_paths(without_fours, digits, tmp_path):
    sufl.save(tmp_path / "m", without_fours)
    model, paths = sufl.load(tmp_path / "m"), [tmp_path / f"{n}.png" for n in range(3)]
    for path, image in zip(paths, digits.x_test, strict=False):
        Image.fromarray(image[..., 0]).convert("RGB").save(path)
    expected = without_fours.answers(digits.x_test[:3])
    for source in (paths, np.array(paths, str), tmp_path):
        assert all(map(np.array_equal, model.answers(source), expected, strict=True))
    assert model.predict(str(paths[1])).tolist() == [expected.labels[1]]
    with pytest.raises(OSError, match="missing.png"):
        model.predict([tmp_path / "missing.png"])


def test_format2_model_predicts_labels_and_requires_a_refit(command, tmp_path):
    model, x = sufl.load(FORMAT2_MODEL), np.arange(200, dtype="u1").reshape(2, 10, 10)
    for method in (
        model.predict_proba,
        model.novelty,
        lambda _: sufl.export(tmp_path / "e", model),
    ):
        with pytest.raises(ValueError, match="refit"):
            method(x)
    np.save(tmp_path / "x.npy", x)
    _, out, err = command("predict", FORMAT2_MODEL, tmp_path / "x.npy")
    assert out.splitlines() == [
        '"sample","label"',
        *(f'{n + 1},"{c}"' for n, c in enumerate(model.predict(x))),
    ]
    assert "refit" in err
