"""The SVM, ridge and kernel classifiers as scikit-learn estimators."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sufl_jax.classifiers.kernel.kernel_fit import fit_kernel
from sufl_jax.classifiers.prediction import decision_function
from sufl_jax.classifiers.ridge import fit_ridge
from sufl_jax.classifiers.svm import fit_svm
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core.validation import check_sample_weight
from sufl_jax.data.duplicates import hash_samples
from sufl_jax.preprocessing.normalization import Standardization
from sufl_jax.sklearn.conventions import FLOATS, Seed, check_unmasked, get_seed

DTYPES = [*FLOATS, np.uint8]


class _Classifier(ClassifierMixin, BaseEstimator):
    unlabeled: object
    _result_attribute: ClassVar[str]

    def _get_fit_options(self, *names: str) -> dict[str, Any]:
        """Return the estimator parameters in `names` and the common fit options as a dict."""
        names += ("standardize", "damping", "class_weight")
        return {name: getattr(self, name) for name in names} | {"calibrate": True}

    def _prepare_rows(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> dict[str, Any]:
        """Validate `X` and `y`, drop unlabeled rows, and sum `sample_weight` over duplicates."""
        rows, labels = validate_data(self, check_unmasked(X), check_unmasked(y), dtype=DTYPES)
        weights = check_sample_weight(sample_weight, len(rows))
        if self.unlabeled is not None:
            is_labeled = labels != self.unlabeled
            rows, labels, weights = rows[is_labeled], labels[is_labeled], weights[is_labeled]
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        # Merging keeps duplicates in one split, and makes a weight of 2 equal to a repeated row.
        row_ids = np.unique(hash_samples(rows), return_inverse=True)[1]
        has_duplicates = row_ids.max() + 1 < len(rows)
        if sample_weight is None and not has_duplicates:
            return {"features": rows, "labels": labels}
        pairs = row_ids * len(self.classes_) + np.searchsorted(self.classes_, labels)
        _, first, merged = np.unique(pairs, return_index=True, return_inverse=True)
        weights = np.bincount(merged, weights)
        is_retained = (weights > 0) | ~np.isin(labels[first], labels[first][weights > 0])
        first, weights = first[is_retained], weights[is_retained]
        return {
            "features": rows[first],
            "labels": labels[first],
            "sample_weight": weights,
            "groups": np.unique(row_ids[first], return_inverse=True)[1],
        }

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, "n ..."]:
        """Return scores ``[n, c]`` for ``X``; if binary, the positive class's scores ``[n]``."""
        scores = self._compute_scores(X)
        return (scores[:, 1] - scores[:, 0]) / 2 if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> Shaped[np.ndarray, " n"]:
        """Return the class with the highest score for each row of ``X``."""
        best = self._compute_scores(X).argmax(axis=1)
        return self.classes_[best]

    def predict_log_proba(self, X: ArrayLike) -> Float[np.ndarray, "n c"]:
        """Return the class log-probabilities ``[n, c]`` for ``X``; see `predict_proba`."""
        scores, fit = self._compute_scores(X).astype(float), getattr(self, self._result_attribute)
        log_prior = 0 if fit.log_prior is None else np.asarray(fit.log_prior)
        return log_softmax(scores * float(fit.sharpness) + log_prior, axis=1)

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "n c"]:
        """Return class probabilities for ``X``, temperature-scaled on the validation set."""
        return np.exp(self.predict_log_proba(X))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: np.ndarray | None = None) -> float:
        """Return the accuracy on the rows of ``X`` whose label in ``y`` is not ``unlabeled``."""
        is_labeled = np.asarray(y).ravel() != self.unlabeled
        return super().score(X, y, is_labeled * (1 if sample_weight is None else sample_weight))

    def _compute_scores(self, X: ArrayLike) -> Float[np.ndarray, "n c"]:
        check_is_fitted(self)
        rows = validate_data(self, check_unmasked(X), reset=False, dtype=DTYPES)
        return np.array(decision_function(getattr(self, self._result_attribute), rows))


class _LinearClassifier(_Classifier):
    @property
    def coef_(self) -> Float[np.ndarray, "c F"]:
        return self._unscale_weights()[:, :-1]

    @property
    def intercept_(self) -> Float[np.ndarray, " c"]:
        return self._unscale_weights()[:, -1]

    def _unscale_weights(self) -> Float[np.ndarray, "c F+1"]:
        """Return the weights and, as the last column, the bias for unstandardized features."""
        check_is_fitted(self)
        fit = getattr(self, self._result_attribute)
        weights, bias = np.asarray(fit.weights, float), np.asarray(fit.bias, float)
        if isinstance(fit.scaling, Standardization):
            weights = weights * np.asarray(fit.scaling.scale) * fit.adjustment.scale
            bias = bias - weights @ fit.adjustment.unscale_values(fit.scaling.mean)
        stacked = np.column_stack([weights, bias])
        return (stacked[1:] - stacked[:1]) / 2 if len(stacked) == 2 else stacked


@dataclass(repr=False, eq=False)
class LinearSVM(_LinearClassifier):
    """A scikit-learn classifier that wraps `fit_svm` and takes its parameters.

    The fit excludes rows whose label equals ``unlabeled``, so in a ``Pipeline`` the transformers
    learn from all rows and the classifier from the labeled rows. ``coef_`` and ``intercept_`` apply
    to the input features or, with ``standardize=False``, to L2-normalized rows.
    """

    _result_attribute: ClassVar = "svm_"

    C: float | None = None
    _: KW_ONLY
    standardize: bool = True
    damping: float = 0.0
    class_weight: ClassWeight = None
    unlabeled: object = None
    random_state: Seed = 0

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit ``X[n, F]`` to ``y[n]``, set ``svm_`` and ``C_``, and return ``self``."""
        arguments = self._prepare_rows(X, y, sample_weight) | self._get_fit_options("C")
        self.svm_ = fit_svm(**arguments, seed=get_seed(self.random_state))
        self.C_ = self.svm_.C
        return self


@dataclass(repr=False, eq=False)
class RidgeClassifier(_LinearClassifier):
    """A scikit-learn classifier that wraps `fit_ridge`; see `LinearSVM` for ``unlabeled``."""

    _result_attribute: ClassVar = "ridge_"

    alpha: float | None = None
    _: KW_ONLY
    standardize: bool = True
    damping: float = 0.0
    class_weight: ClassWeight = None
    unlabeled: object = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit ``X[n, F]`` to ``y[n]``, set ``ridge_`` and ``alpha_``, and return ``self``."""
        arguments = self._prepare_rows(X, y, sample_weight) | self._get_fit_options("alpha")
        self.ridge_ = fit_ridge(**arguments)
        self.alpha_ = self.ridge_.alpha
        return self


@dataclass(repr=False, eq=False)
class KernelClassifier(_Classifier):
    """A scikit-learn classifier that wraps `fit_kernel`; see `LinearSVM` for ``unlabeled``."""

    _result_attribute: ClassVar = "kernel_"

    alpha: float | None = None
    _: KW_ONLY
    gamma: float | None = None
    landmarks: int | None = None
    standardize: bool = True
    damping: float = 0.0
    class_weight: ClassWeight = None
    unlabeled: object = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit ``X[n, F]`` to ``y[n]``, set ``kernel_``, ``alpha_``, ``gamma_``; return ``self``."""
        options = self._get_fit_options("alpha", "gamma", "landmarks")
        self.kernel_ = fit_kernel(**self._prepare_rows(X, y, sample_weight), **options)
        self.alpha_, self.gamma_ = self.kernel_.alpha, self.kernel_.gamma
        return self
