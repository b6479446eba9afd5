from pathlib import Path

import jax
import numpy as np
import pytest

import sufl_jax as sufl

RELEASED = Path(__file__).parents[1] / "released"
PATHS = [p for p in sorted(RELEASED.glob("format[34]/*.sufl")) if p.stem != "custom"]


def check_is_short(item):
    lines = repr(item).splitlines()
    assert lines[0] == f"{type(item).__name__}("
    assert (len(lines) <= 16, max(map(len, lines)) <= 105) == (True, True), item
    assert "rray(" not in repr(item)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_model_and_extractor_are_summarized(path):
    model = sufl.load(path)
    branches = getattr(model.extractor, "branches", ())
    parts = model.extractor, model.extractor.inputs, model.svm, model.neighbours, *branches
    for item in (model, *filter(None, parts)):
        check_is_short(item)


def test_dataset_shows_shapes_and_class_counts():
    data = sufl.Dataset.from_training_set(np.zeros((9, 20), "f4"), np.arange(9, dtype="i4") % 3)
    assert repr(data._replace(columns=tuple("abcdefghij"))).splitlines() == [
        "Dataset(",
        "  x_train=float32[9,20],",
        "  y_train=int32[9] in 3 classes,",
        "  x_test=float32[0,20],",
        "  y_test=int32[0],",
        "  columns=('a', 'b', 'c', 'd', 'e', 'f', ... 4 more),",
        ")",
    ]


def test_result_shows_its_losses_and_status():
    encoder = sufl.bind(sufl.encoders.split_threshold, threshold=np.float32(0.25))
    result = sufl.Result(np.ones((4, 9), "f4"), encoder, np.array([3.0, 2, 1.5]), "step limit")
    assert repr(result).splitlines()[1:-1] == [
        "  filters=float32[4,9],",
        "  encoder=split_threshold(threshold=0.25),",
        "  history=float64[3] from 3 to 1.5,",
        "  status='step limit',",
    ]


def test_summary_accepts_tracers_batches_and_other_leaves():
    model = sufl.load(RELEASED / "format3/paper.sufl")
    for item in (model, model.extractor):
        jax.eval_shape(check_is_short, item)
        check_is_short(jax.tree.map(lambda leaf: np.stack([leaf] * 2), item))
        check_is_short(jax.tree.map(lambda leaf: None, item))
