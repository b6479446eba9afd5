import json

import jax
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, recall_score

import sufl_jax as sufl
from sufl_jax.evaluation.outcome import estimate_proportion

RAW = ["--recipe", "raw", "--classifier", "ridge"]
NAMES = ["<img src=x onerror=alert(1)>", "{{ 7 * 7 }}", '=猫"&']


@pytest.fixture
def image_directory(tmp_path, rng):
    """Return a directory of imbalanced, overlapping classes with HTML and formulas as names."""
    for index, label in enumerate(np.repeat([0, 1, 2], [10, 20, 30])):
        (directory := tmp_path / "images" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(100 + 6 * label, 20, (6, 6)).astype("u1")
        Image.fromarray(pixels).save(directory / f"<b>{index}.png")
    return tmp_path / "images"


def test_cross_validation_report_matches_sklearn_and_escapes_names(
    command, image_directory, tmp_path
):
    out = tmp_path / "out"
    status, printed, _ = command("run", image_directory, *RAW, "--cv", 3, "--out", out)
    metrics, table = (
        json.loads((out / "metrics.json").read_text()),
        pd.read_csv(out / "predictions.csv"),
    )
    assert (status, metrics["recipe"], metrics["folds"]) == (0, "raw", 3)
    assert sorted(table["sample"]) == sorted(map(str, image_directory.glob("*/*")))
    true, labels = (table[name].str.lstrip("'") for name in ("true", "label"))
    assert all(f"/{name}/" in path for name, path in zip(true, table["sample"], strict=True))
    assert not table["label"].str.startswith("=").any()
    assert metrics["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(true, labels))
    recalls = recall_score(true, labels, labels=NAMES, average=None)
    assert metrics["per_class"] == pytest.approx(dict(zip(NAMES, recalls, strict=True)))
    assert f"recall of {NAMES[0]}: {recalls[0]:.2%} (" in printed
    assert "recipe: raw" in printed

    page = BeautifulSoup((out / "report.html").read_bytes(), "html.parser")
    assert all(image["src"].startswith("data:image/png") for image in page("img"))
    assert not page(["script", "link"]) and all(name in page.text for name in NAMES)
    errors = table[true != labels].sort_values("probability", ascending=False)
    displayed = [figure.small.text for figure in page("figure") if figure.img]
    assert displayed[:3] == errors["sample"].tolist()[:3]
    assert len(displayed) == len(errors)


def test_predict_scores_only_samples_of_known_classes(command, image_directory, tmp_path, rng):
    command("fit", image_directory, *RAW, "--out", model := tmp_path / "m")
    (image_directory / "other").mkdir()
    Image.new("L", (6, 6), 100).save(image_directory / "other" / "blank.png")
    printed = command("predict", model, image_directory, "--out", tmp_path / "p.csv")[1]
    table = pd.read_csv(tmp_path / "p.csv").set_index("sample")
    assert list(table) == ["label", "probability", "novelty", "novel"]
    assert table["novel"][str(image_directory / "other" / "blank.png")] == "yes"
    correct_count = sum(
        f"/{label.lstrip(chr(39))}/" in path for path, label in table["label"].items()
    )
    assert printed.startswith(f"accuracy {correct_count / 60:.2%} (") and "60 of 61" in printed
    assert "accuracy" not in command("predict", model, image_directory / "other")[2]

    frame = pd.DataFrame({"x": rng.normal(size=20) + 9 * (np.arange(20) % 2), "y": list("ab") * 10})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame[["x"]].to_csv(tmp_path / "bare.csv", index=False)
    command("fit", tmp_path / "t.csv", "--label", "y", *RAW, "--out", model)
    assert "accuracy 100.00%" in command("predict", model, tmp_path / "t.csv")[2]
    status, _, errors = command("predict", model, tmp_path / "bare.csv")
    assert status == 0 and "accuracy" not in errors


def test_grouped_folds_prevent_patient_leakage(command, tmp_path, rng):
    patient = np.arange(200) // 5
    x = rng.normal(size=(40, 50))[patient] + 0.1 * rng.normal(size=(200, 50))
    np.savez(data := tmp_path / "d.npz", x=x, y=patient % 2, patient=patient)
    ungrouped, grouped = (
        json.loads(command("run", data, *RAW, "--cv", 4, "--json", *flags)[1])
        for flags in ([], ["--groups", "patient"])
    )
    assert ungrouped["test_accuracy"] > 0.95 > 0.75 > grouped["test_accuracy"]
    assert np.ptp(grouped["intervals"]["test_accuracy"]) > 0.22  # of 40 patients, not 200 rows
    options = {"recipe": "raw", "classifier": "ridge", "folds": 4}
    for groups in ("patient", patient.astype(str)):
        outcome = sufl.cross_validate(jax.random.key(0), data, groups=groups, **options)
        assert outcome.accuracy.value == grouped["test_accuracy"]
    assert "too few for 41 folds" in command("run", data, "--cv", 41, "--groups", "patient")[2]
    assert "at least 2" in command("run", data, "--cv", 1)[2]


@pytest.mark.parametrize(("correct_count", "count"), [(0, 5), (7, 10), (300, 300)])
def test_interval_matches_wilson(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    assert estimate_proportion(np.arange(count) < correct_count)[1:3] == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_balanced_accuracy_interval_has_nominal_coverage(rng):
    true, recalls, covered = np.repeat([0, 1], [10, 200]), np.array([0.5, 0.9]), []
    for _ in range(300):
        labels = np.where(rng.random(210) < recalls[true], true, 1 - true)
        estimate = sufl.Outcome(true, sufl.Answers(labels, None, None), true).balanced_accuracy
        covered.append(estimate.low <= 0.7 <= estimate.high)
    assert 0.91 < np.mean(covered) < 0.995


def run_report(command, source, output_directory, *arguments):
    """Return the metrics, then the printed report and the page's text in lowercase."""
    printed = command("run", source, *RAW, "--out", output_directory, *arguments)[1]
    page = BeautifulSoup((output_directory / "report.html").read_bytes(), "html.parser")
    return json.loads((output_directory / "metrics.json").read_text()), printed, page.text.lower()


def test_duplicates_across_splits_are_reported(command, tmp_path, rng):
    x, y = rng.normal(size=(80, 200)), rng.integers(2, size=80)
    np.savez(
        path := tmp_path / "d.npz", x_train=x[:50], y_train=y[:50], x_test=x[30:], y_test=y[30:]
    )
    metrics, *texts = run_report(command, path, tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")[20:]
    expected = (table["label"] == table["true"]).mean()
    assert metrics["test_duplicates"] == 20
    assert metrics["accuracy_without_duplicates"] == expected < metrics["test_accuracy"]
    assert all(f"20 of 50; accuracy without them: {expected:.2%}" in text for text in texts)

    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y)
    assert run_report(command, path, tmp_path / "out")[0]["accuracy_without_duplicates"] is None


def test_unscored_and_untrained_classes_are_named(command, tmp_path, rng):
    y = np.repeat(["a", "b", "pair", "solo"], [20, 20, 2, 6])
    patient = np.where(y == "solo", -1, np.arange(48))
    np.savez(path := tmp_path / "d.npz", x=rng.normal(size=(48, 3)), y=y, patient=patient)
    metrics, *texts = run_report(command, path, tmp_path / "out", "--groups", "patient")
    assert (metrics["unscored_classes"], metrics["untrained_classes"]) == (["pair", "solo"], [])
    assert all("no sample of them: pair, solo" in text for text in texts)
    metrics, *texts = run_report(command, path, tmp_path / "out", "--groups", "patient", "--cv", 2)
    assert (metrics["unscored_classes"], metrics["untrained_classes"]) == ([], ["solo"])
    assert all("training set lacks them: solo" in text for text in texts)
