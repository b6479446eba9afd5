import numpy as np
import pytest

import sufl_jax as sufl


@pytest.mark.parametrize(
    ("first_options", "map_side"), [({}, 6), ({"grid": 4, "pooling": "max"}, 4)]
)
def test_stack_applies_its_layers_in_sequence(key, digits, first_options, map_side):
    layers = [{"learner": "pca", "patch_size": 3} | first_options, {"learner": "patches"}]
    stack = sufl.fit_stack(key, digits.x_train[:50], layers, num_filters=4)
    maps = sufl.extract_features(stack.layers[0], digits.x_train[:5], flatten=False)
    assert maps.shape == (5, map_side, map_side, 8)
    expected = sufl.extract_features(stack.layers[1], maps)
    assert np.allclose(sufl.extract_features(stack, digits.x_train[:5]), expected, atol=1e-4)


def test_sarm_dictionaries_are_overcomplete_and_arm_steps_changes_features(key, digits):
    options = {"recipe": "sarm", "num_filters": 8, "max_steps": 1, "num_patches": 300}
    stacks = [sufl.fit_extractor(key, digits.x_train[:50], arm_steps=k, **options) for k in (0, 2)]
    assert [layer.filters.shape for layer in stacks[0].layers] == [(8, 4), (16, 4)]
    assert not np.allclose(
        *(sufl.extract_features(s, digits.x_test[:5]) for s in stacks), rtol=0.05
    )


@pytest.mark.parametrize("convolutional", [False, True])
def test_sarm_concatenates_the_features_of_all_layers(key, digits, convolutional):
    options = {"recipe": "sarm", "num_filters": 8, "max_steps": 1, "num_patches": 300, "grid": 2}
    x = digits.x_train[:50]
    stack = sufl.fit_extractor(key, x, convolutional=convolutional, **options)
    maps = np.asarray(sufl.extract_features(stack.layers[0], x, flatten=False))
    weights = np.exp(-2 * ((np.arange(4) + 0.5) / 2 - [[0.5], [1.5]]) ** 2)
    weights /= weights.sum(1, keepdims=True)
    lower = np.einsum("ih,jw,nhwf->nijf", weights, weights, maps).reshape(50, -1)
    expected = np.c_[lower, sufl.extract_features(stack.layers[1], maps)]
    assert np.allclose(sufl.extract_features(stack, x), expected, atol=1e-3)
