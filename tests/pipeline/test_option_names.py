import inspect
import re

import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.core.binding import get_parameters
from sufl_jax.sklearn import PatchFeatures

INTERFACES = {
    "fit_layer": lambda key, data, options: sufl.fit_layer(key, data.x_train, **options),
    "fit_stack": lambda key, data, options: sufl.fit_stack(key, data.x_train, [options]),
    "fit_model": lambda key, data, options: sufl.fit_model(key, *data[:2], **options),
    "evaluate": lambda key, data, options: sufl.evaluate(key, data, **options),
    "ablate": lambda key, data, options: sufl.ablate(data, **options),
    "estimator": lambda key, data, options: PatchFeatures(options=options).fit(data.x_train),
    "load": lambda key, data, options: sufl.data.load("digits", **options),
}


@pytest.mark.parametrize(
    ("interface", "options", "expected"),
    [
        ("fit_layer", {"n_filters": 3, "steps": 1}, "num_filters, max_steps"),
        ("fit_layer", {"learner": "dictionary", "l1_weigth": 1}, "l1_weight"),
        ("fit_layer", {"learner": "k-means"}, "kmeans"),
        ("fit_stack", {"patchsize": 3}, "patch_size"),
        ("fit_model", {"class_weights": "balanced"}, "class_weight"),
        ("fit_model", {"unlabelled": None}, "unlabeled"),
        ("fit_model", {"c": 1}, "C"),
        ("fit_model", {"recipe": "sarm", "dept": 1}, "depth"),
        ("fit_model", {"embedding": {"dimensions": 3}}, "dimension"),
        ("fit_model", {"encoder": "split-threshold", "encoder.treshold": 1}, "threshold"),
        ("evaluate", {"classifier": "ridge", "alfpha": 1}, "alpha"),
        ("ablate", {"score": ["clustering"]}, "scores"),
        ("ablate", {"sweep": {"whitening": [True]}}, "whiten"),
        ("ablate", {"scores": ["nearest-neighbors"]}, "nearest-neighbours"),
        ("estimator", {"contrast_epsilon": 1}, "contrast_eps"),
        ("load", {"splits": False}, "split"),
    ],
)
def test_misspelled_name_gets_a_suggestion(key, digits, interface, options, expected):
    with pytest.raises(ValueError, match=re.escape(f"; did you mean {expected}?")):
        INTERFACES[interface](key, digits, options)


@pytest.mark.parametrize("options", [{"color": 1}, {"learner": "random", "max_steps": 1}])
def test_unrelated_or_inapplicable_name_gets_no_suggestion(key, digits, options):
    with pytest.raises(ValueError, match=r"has no option \w+$"):
        sufl.fit_layer(key, digits.x_train, **options)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run digits --filter 3", "--filters"),
        ("run digits --num_filters=3", "--filters"),
        ("ablate digits --variant a weight_decy=1", "weight_decay"),
    ],
)
def test_command_suggests_a_name(command, tmp_path, arguments, expected):
    status, _, errors = command(*arguments.split(), "--out", tmp_path)
    assert (status, f"did you mean {expected}?" in errors) == (1, True), errors


@pytest.mark.parametrize("function", [sufl.fit_layer, sufl.fit_model])
def test_common_options_are_in_the_signature(function):
    parameters = get_parameters(function)
    for name in ("num_filters", "learner", "objective", "max_steps", "weight_decay", "callback"):
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY


def test_custom_classifier_keeps_an_option_that_fit_layer_only_forwards():
    def fit_custom(features, labels, *, batch_size=1):
        return batch_size

    method = sufl.make_method("paper", fit_custom, batch_size=7)
    assert method.classifier(np.zeros((2, 1)), np.arange(2)) == 7
