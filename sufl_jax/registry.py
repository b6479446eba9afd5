"""The built-in components by name, for the API, the CLI, saved files and the estimators.

`COMPONENTS` has one entry per component. Imports are lazy, so `--help` does not import JAX.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple


class RecipeDefaults(NamedTuple):
    """The pipeline defaults of a recipe, which the user's options override."""

    classifier: str = "svm"
    class_weight: str | None = None
    linear_copies: int = 0  # augmented copies of each sample, for a linear classifier
    reported_name: str | None = None


class Recipe(NamedTuple):
    """An extractor's `fit` function and metadata. A plain callable is wrapped as `Recipe(fit)`."""

    fit: Callable[..., Any]  # (key, samples, **options) -> Extractor
    select: Callable[..., Any] | None = None  # (extractor, rows, progress) -> Selection, by labels
    get_defaults: Callable[..., RecipeDefaults] = lambda shape, kind, options: RecipeDefaults()
    kind: str | None = None  # the sample kind, if the recipe implies one
    detailed: bool = False  # whether image files are read at a higher resolution
    name: str | None = None  # set by `resolve_recipe` for a built-in recipe


class ClassifierSpec(NamedTuple):
    """A classifier's `fit` function and metadata. A callable becomes `ClassifierSpec(fit)`."""

    fit: Callable[..., Any]  # (features, labels, **options) -> predictor
    calibrates: bool = False  # it also accepts label names, and features of any dtype
    accepts_shards: bool = False  # each process may pass only its shard of the features
    is_linear: bool | None = None
    check_size: Callable[..., object] = lambda row_count, classifier: None  # before any fit


class Component:
    """The import `path` of a function in this package, and the `options` bound to it."""

    def __init__(self, path: str, **options: object) -> None:
        self.path, self.options = f"sufl_jax.{path}", options


COMPONENTS = {
    "recipe": {
        "auto": Component("recipes.auto:RECIPE"),
        "paper": Component("extractors.layer_fit:fit_layer"),
        "signal": Component("recipes.signal:RECIPE"),
        "raw": Component("extractors.custom:fit_raw"),
        "gradient": Component("extractors.gradient:fit_gradient"),
        "pcanet": Component("extractors.pcanet:fit_pcanet"),
        "scattering": Component("extractors.scattering:fit_scattering"),
        "hmax": Component("extractors.hmax:fit_hmax"),
        "sarm": Component("recipes.sarm:fit_sarm"),
        "branches": Component("extractors.branches:fit_branches"),
        "fast": Component("recipes.fast:fit_second_order"),
        "best": Component("recipes.best:RECIPE"),
    },
    "learner": {
        "l2-sparse-filtering": Component("learners:learn_filters"),
        "sparse-filtering": Component("learners:learn_filters", weight_decay=0.0),
        "random": Component("learners:random_filters"),
        "patches": Component("learners:random_patches"),
        "kmeans": Component("learners:learn_kmeans"),
        "omp": Component("learners:learn_omp"),
        "dictionary": Component("learners:learn_dictionary"),
        "psd": Component("learners:learn_psd"),
        "pca": Component("learners:learn_pca"),
        "ica": Component("learners:learn_ica"),
        "autoencoder": Component("learners:learn_autoencoder"),
        "rbm": Component("learners:learn_rbm"),
    },
    "objective": {
        "sparse-filtering": Component("objectives:sparse_filtering"),
        "multiview-sparse-filtering": Component("objectives:multiview_sparse_filtering"),
        "info-nce": Component("objectives:info_nce"),
        "vicreg": Component("objectives:vicreg"),
        "slowness": Component("objectives:slowness"),
    },
    "encoder": {
        "absolute": Component("encoders:absolute"),
        "rectifier": Component("encoders:rectifier"),
        "leaky": Component("encoders:leaky"),
        "split-threshold": Component("encoders:split_threshold"),
        "triangle": Component("encoders:triangle"),
        "hard": Component("encoders:hard_assignment"),
        "sigmoid": Component("encoders:sigmoid"),
        "linear": Component("encoders:linear"),
        "arm": Component("encoders:arm", split=True),
        "convolutional-arm": Component("encoders:convolutional_arm", split=True),
        "lasso": Component("encoders:lasso", split=True),
    },
    "pooling": {  # each is constructed from `grid` and `power`
        **{
            kind: Component("extractors.pooling:Pooling", kind=kind)
            for kind in ("sum", "mean", "max", "gaussian", "block-gaussian", "moments")
        },
        **{
            kind: Component("extractors.counting:Counting", kind=kind)
            for kind in ("shares", "winners", "lagged")
        },
    },
    "augmentation": {
        name: Component(f"preprocessing.augmentation:{name}") for name in ("shift", "crop")
    },
    "views": {
        "image": Component("preprocessing.augmentation:augment_image"),
        "signal": Component("preprocessing.augmentation:augment_signal"),
        "shift": Component("preprocessing.augmentation:shift"),
        "crop": Component("preprocessing.augmentation:crop"),
        "resized-crop": Component("preprocessing.augmentation:resized_crop"),
        "color-jitter": Component("preprocessing.augmentation:color_jitter"),
        "noise": Component("preprocessing.augmentation:add_noise"),
        "neighbors": Component("preprocessing.views:shift_to_neighbor"),
    },
    "classifier": {
        "svm": Component("classifiers.svm:SPEC"),
        "ridge": Component("classifiers.ridge:SPEC"),
        "kernel": Component("classifiers.kernel.kernel_fit:SPEC"),
    },
}


def find_component(kind: str, component: str | Callable[..., Any]) -> Callable[..., Any]:
    """Return the function named `component` in `COMPONENTS[kind]`, or `component` if callable."""
    from sufl_jax.core import binding, validation

    if callable(component):
        return component
    entry = validation.lookup_option(component, COMPONENTS[kind], kind)
    function = resolve_name(entry.path)
    function = function.fit if isinstance(function, Recipe | ClassifierSpec) else function
    return binding.bind(function, **entry.options) if entry.options else function


def resolve_recipe(recipe: str | Callable[..., Any]) -> Recipe:
    """Return the `Recipe` for `recipe`: a name, or a function with optional bound options."""
    name, spec = _resolve_spec("recipe", recipe, Recipe)
    return spec._replace(name=name)


def resolve_classifier(classifier: str | Callable[..., Any]) -> ClassifierSpec:
    """Return the `ClassifierSpec` for `classifier`: a name, or a (partially applied) function."""
    return _resolve_spec("classifier", classifier, ClassifierSpec)[1]


def _resolve_spec(kind: str, component: Any, spec_type: Any) -> tuple[str | None, Any]:
    from sufl_jax.core.binding import bind, unwrap_function

    function = unwrap_function(bind(find_component(kind, component)))
    for name, entry in COMPONENTS[kind].items():
        if entry.path.partition(":")[0] == getattr(function, "__module__", None):
            spec = resolve_name(entry.path)
            spec = spec if isinstance(spec, spec_type) else spec_type(spec)
            if spec.fit is function:
                return name, spec
    return None, spec_type(function)
