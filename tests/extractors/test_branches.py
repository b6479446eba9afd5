import jax
import numpy as np
import pytest

import sufl_jax as sufl

SMALL = {"num_filters": 4, "learner": "random", "num_patches": 500}


def fit_mean_square(key, samples):
    return lambda sample: (sample * sample).mean(axis=0)


def test_features_equal_the_concatenated_branch_features(key, photos, tmp_path):
    branches = {"fine": SMALL | {"patch_size": 3}, "edges": {"recipe": "gradient"}}
    extractor = sufl.fit_extractor(key, photos, recipe="branches", branches=branches)
    expected = [
        sufl.extract_features(
            sufl.fit_extractor(jax.random.fold_in(key, n), photos, **options), photos
        )
        for n, options in enumerate(branches.values())
    ]
    sufl.save(tmp_path / "m", extractor)
    actual = sufl.extract_features(sufl.load(tmp_path / "m"), photos)
    assert np.allclose(actual, np.hstack(expected), rtol=1e-4, atol=1e-4)


def test_signal_branches_accept_a_custom_recipe(key, rng):
    signals = rng.normal(size=(6, 40))
    extractor = sufl.fit_branches(
        key, signals, [SMALL | {"patch_size": (5,)}, {"recipe": fit_mean_square}]
    )
    features = sufl.extract_features(extractor, signals)
    assert features.shape == (6, 5)
    assert np.allclose(features[:, -1], (signals**2).mean(1), rtol=1e-5)


def test_cli_parses_branches_as_a_literal(command):
    branches = "branches=[{'patch_size': 3}, {'patch_size': 5, 'grid': 1}]"
    options = "--recipe", "branches", "--learner", "random", "--filters", 8, "-C", 1, "--json"
    assert '"features": 40' in command("run", "digits", *options, "--set", branches)[1]


@pytest.mark.parametrize(
    ("branches", "message"),
    [([], "dicts of options"), (["fast"], "dicts"), ([{"recipe": "raw", "grid": 2}], "branch 1")],
)
def test_invalid_branches_raise(key, photos, branches, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_branches(key, photos, branches)
