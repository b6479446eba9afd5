import jax
import numpy as np
import pytest

from sufl_jax.core import random


@pytest.mark.parametrize("count", [7, 50_000])
def test_padded_draws_match_jax_random(key, count):
    lengths = (1000, 27, 3)
    expected = jax.random.randint(key, (3, count), 0, np.array(lengths)[:, None])
    assert np.array_equal(random.draw_indices(key, lengths, count), expected)
    assert np.allclose(
        random.draw_normal(key, (3, count)), jax.random.normal(key, (3, count)), atol=1e-5
    )
