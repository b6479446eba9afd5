"""Randomly sampled patches as filters."""

from functools import partial

from jaxtyping import Array, Float

from sufl_jax import encoders
from sufl_jax.core.binding import bind
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.clustering import learn_omp
from sufl_jax.learners.minibatch import sample_nonzero_rows
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.preprocessing.normalization import normalize_rows


@declares(whiten=True, encoder=encoders.split_threshold, control=partial(learn_omp, max_steps=0))
def random_patches(key: Array, patches: Float[AnyArray, "N D"], num_filters: int) -> Result:
    """Sample `num_filters` rows of `patches` `[N, D]` and normalize them to unit length.

    The `Result` has the `split_threshold` encoder.
    """
    filters, rows = init_learner(key, patches, num_filters)
    filters = normalize_rows(sample_nonzero_rows(key, rows, len(filters)))
    return Result(filters, bind(encoders.split_threshold))
