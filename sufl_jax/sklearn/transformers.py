"""scikit-learn transformers for unsupervised feature learning."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from sufl_jax.core.patches import Size
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.extractors.pooling import Pool
from sufl_jax.inputs.preparation import get_column_names, select_columns
from sufl_jax.learners.result import Encoder, Learner
from sufl_jax.objectives.sparse_filtering_loss import Objective
from sufl_jax.pipeline.fit import fit_extractor
from sufl_jax.pipeline.transfer import RecipeArgument
from sufl_jax.sklearn.conventions import FLOATS, Seed, check_unmasked, get_seed


class _Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Base class that passes the parameters that are not None to `fit_extractor`."""

    _options: ClassVar[dict[str, Any]] = {}
    _validation: ClassVar[dict[str, Any]] = {"dtype": FLOATS}

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit ``extractor_`` to ``X`` and return ``self``; ``y`` only selects hyperparameters."""
        samples = self._validate_samples(X, reset=True)
        params = {name: v for name, v in self.get_params(deep=False).items() if v is not None}
        key = jax.random.key(get_seed(params.pop("random_state", None)))
        if "n_components" in params:
            params["num_filters"] = params.pop("n_components")
        params.pop("channels_first", None)
        extra = params.pop("options", {})
        self.extractor_ = fit_extractor(key, samples, labels=y, **self._options | params | extra)
        one_row = jax.eval_shape(lambda: extract_features(self.extractor_, samples[:1]))
        self._n_features_out = one_row.shape[1]
        return self

    def transform(self, X: ArrayLike) -> Float[np.ndarray, "n F"]:
        """Return the float32 features ``[n, F]`` of the samples ``X``."""
        check_is_fitted(self)
        columns = tuple(getattr(self, "feature_names_in_", ()))
        samples = self._validate_samples(select_columns(X, columns), reset=False)
        return np.array(extract_features(self.extractor_, samples), np.float32)

    def _validate_samples(self, X: ArrayLike, reset: bool) -> Any:
        samples = validate_data(self, check_unmasked(X), reset=reset, **self._validation)
        if get_column_names(X):  # the names are needed to detect timestamp and ID columns
            return pd.DataFrame(samples, columns=get_column_names(X))
        is_channels_first = getattr(self, "channels_first", False) and samples.ndim > 2
        return np.moveaxis(samples, 1, -1) if is_channels_first else samples

    @property
    def components_(self) -> Float[np.ndarray, "K D"]:
        """The filter matrix ``[K, D]``, in the space of the preprocessed rows or patches."""
        return np.asarray(self.extractor_.filters)  # type: ignore[attr-defined]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


@dataclass(repr=False, eq=False)
class _RowFeatures(_Features):
    n_components: int = 100
    _: KW_ONLY
    encoder: str | Encoder | None = None
    whiten: bool | None = None
    options: dict[str, Any] | None = None
    random_state: Seed = None


@dataclass(repr=False, eq=False)
class _IterativeRowFeatures(_RowFeatures):
    _: KW_ONLY
    max_steps: int | None = None


@dataclass(repr=False, eq=False)
class SparseFiltering(_IterativeRowFeatures):
    """L2-regularized sparse filtering on standardized rows ``[n, D]``.

    In all transformers, ``n_components`` is the number of filters, ``random_state`` is the seed,
    and ``options`` contains further options of `fit_layer` or the learner. None selects a default.

    >>> rows = np.random.default_rng(0).normal(size=(50, 4))
    >>> SparseFiltering(3, max_steps=0, random_state=0).fit_transform(rows).shape
    (50, 3)
    """

    _: KW_ONLY
    weight_decay: float | None = None
    objective: str | Objective | None = None


class RandomFilters(_RowFeatures):
    """A baseline transformer that uses the randomly initialized filters of `SparseFiltering`."""

    _options: ClassVar = {"learner": "random"}


class RandomPatches(_RowFeatures):
    """A transformer whose filters are randomly sampled training rows."""

    _options: ClassVar = {"learner": "patches"}


class PCAFeatures(_RowFeatures):
    """A PCA transformer with a sign-split soft-threshold encoder, or ``encoder="linear"``."""

    _options: ClassVar = {"learner": "pca"}


class KMeansFeatures(_IterativeRowFeatures):
    """A transformer that applies the triangle encoder to the distances to k-means centroids."""

    _options: ClassVar = {"learner": "kmeans"}


class OMP(_IterativeRowFeatures):
    """An orthogonal matching pursuit (OMP-1) transformer with a sign-split soft threshold."""

    _options: ClassVar = {"learner": "omp"}


class DictionaryLearning(_IterativeRowFeatures):
    """A sparse coding transformer with sign-split 0-ARM codes; ``encoder="lasso"`` is exact."""

    _options: ClassVar = {"learner": "dictionary"}


class PredictiveSparseDecomposition(_IterativeRowFeatures):
    """A transformer that trains an encoder and a dictionary jointly, with sign-split codes."""

    _options: ClassVar = {"learner": "psd"}


class ICA(_IterativeRowFeatures):
    """A transformer that outputs absolute ICA activations; reconstruction ICA if overcomplete."""

    _options: ClassVar = {"learner": "ica"}


class SparseAutoencoder(_IterativeRowFeatures):
    """A transformer that outputs the hidden-layer activations of a sparse autoencoder."""

    _options: ClassVar = {"learner": "autoencoder"}


class SparseRBM(_IterativeRowFeatures):
    """A transformer that outputs the hidden-unit probabilities of a sparse Gaussian RBM."""

    _options: ClassVar = {"learner": "rbm"}


@dataclass(repr=False, eq=False)
class PatchFeatures(_Features):
    """Pooled features of images ``[n, H, W, C]`` or, with ``patch_size=(w,)``, of signals.

    The parameters are those of `fit_layer`; None selects the recipe's default. ``recipe="signal"``
    also accepts signals. ``channels_first`` selects the layout ``[n, C, ...]`` of aeon and sktime.
    A fitted extractor or `Model` as ``recipe`` is reused with its filters unchanged.
    ``embedding`` is True, or a dict of options, to append `fit_embedding`.
    """

    _validation: ClassVar = {"dtype": "numeric", "allow_nd": True}

    n_components: int | None = None
    _: KW_ONLY
    recipe: RecipeArgument = "paper"
    learner: str | Learner | None = None
    patch_size: Size | None = None
    stride: Size | None = None
    num_patches: int | None = None
    max_steps: int | None = None
    weight_decay: float | None = None
    encoder: str | Encoder | None = None
    whiten: bool | None = None
    pooling: str | Pool | None = None
    grid: Size | None = None
    embedding: bool | dict[str, Any] | None = None
    channels_first: bool = False
    options: dict[str, Any] | None = None
    random_state: Seed = None
