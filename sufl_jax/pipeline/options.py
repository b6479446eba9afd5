"""Build a `Method` from a recipe and options. This module implements all option routing."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Array, Shaped

from sufl_jax import registry
from sufl_jax.classifiers.predictors import Classifier
from sufl_jax.core.binding import (
    OptionError,
    accepts_option,
    bind,
    check_options,
    has_parameter,
    list_options,
    suggest_options,
)
from sufl_jax.core.patches import get_default_patch_size
from sufl_jax.core.progress import set_context
from sufl_jax.core.sample_kind import DECLARED_LAYOUT, SampleLayout, resolve_kind
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.custom import as_extractor
from sufl_jax.extractors.embedding_fit import fit_embedding
from sufl_jax.extractors.layer_fit import fit_layer
from sufl_jax.inputs.training_rows import Copies
from sufl_jax.learners.filtering import learn_filters
from sufl_jax.learners.result import Result
from sufl_jax.learners.traits import CONTROL_RESULTS
from sufl_jax.optimize.callbacks import (
    Callback,
    call_with_callback,
    get_callback_option,
    mute_callbacks,
)
from sufl_jax.pipeline.classification import is_linear
from sufl_jax.pipeline.transfer import RecipeArgument, get_target_format, resolve_recipe

FitExtractor = Callable[[Array, Shaped[AnyArray, "n ..."]], Extractor]
Options = dict[str, Any]
LEARNER_OPTIONS = ("max_steps", "tolerance")  # the SVM takes these as `classifier.NAME`
DATA_OPTIONS = ("unlabeled", "groups", "sample_weight", "keep", "kind")
PIPELINE_OPTIONS = ("recipe", "classifier", "augmentation", "copies", "embedding", "callback")
CONTROL = {"learner": "random"}


@set_summary_repr
class Method(NamedTuple):
    """Functions that fit an `extractor`, a `classifier` and an untrained `control` extractor.

    `copies` describes the augmented training samples, if any, and `class_weight` is the
    classifier's default. `with_recipe(name)` returns the method with another recipe's defaults.
    """

    extractor: FitExtractor
    classifier: Classifier
    control: FitExtractor
    copies: Copies | None = None
    class_weight: str | None = None
    name: str | None = None
    with_recipe: Callable[[str], Method] | None = None

    def apply_recipe_defaults(self, extractor: Extractor) -> Method:
        """Return the method with the defaults of the built-in recipe that fitted `extractor`."""
        name = extractor.advice.recipe
        return self.with_recipe(name) if name and self.with_recipe else self


def make_method(
    recipe: RecipeArgument = "paper",
    classifier: str | Classifier | None = None,
    *,
    shape: tuple[int, ...] = (),
    layout: SampleLayout | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Method:
    """Return a `Method`. Bind the `options` in the signature of `classifier`, others to `recipe`.

    Raises ValueError for an unknown component or option.

    Args:
        recipe: A name, a function, or a fitted extractor or `Model`, whose filters are reused.
        classifier: By default the SVM. `signal` uses ridge, as does `auto` for signals or up to
            5,000 images, but `C` implies the SVM and `alpha` ridge. `auto` balances class weights.
        shape: The shape `[n, ...]` of the training samples, which selects the default classifier.
        callback: Receives the steps of `extractor`; see `minimize`.
        options: `augmentation` and `copies` add augmented samples, by default one shifted copy,
            which `best` adds for a linear classifier. `COMPONENT.NAME` sets a component's option,
            as in `{"encoder.threshold": 0.5}`. `embedding` is True, or a dict of options, to append
            `fit_embedding` to the recipe.
    """
    spec, is_fitted = resolve_recipe(recipe), get_target_format(recipe) is not None
    fit = spec.fit if is_fitted else registry.find_component("recipe", cast(Any, recipe))
    name, layout = spec.name or getattr(recipe, "__name__", "custom"), layout or SampleLayout()
    if "extractor" in options and not has_parameter(fit, "extractor"):
        raise OptionError("there is no option extractor; pass a fitted extractor as recipe=...")
    defaults = spec.get_defaults(shape, layout.kind, options)
    implies_ridge = "alpha" in options and not accepts_option(fit, "alpha")
    default = "ridge" if implies_ridge else defaults.classifier
    default = default if options.get("C") is None else "svm"
    options, embedding = _split_embedding_options(options)
    rebuild = partial(_make_method_with_recipe, fit, classifier, shape, layout, options)
    options = {"recipe": fit, "classifier": classifier or default} | options
    options = _bind_component_options(options)
    fit = options.pop("recipe")
    classify = registry.find_component("classifier", options.pop("classifier"))
    if defaults.linear_copies and "copies" not in options and is_linear(classify):
        options["copies"] = defaults.linear_copies
    copies = _make_copies(options.pop("augmentation", None), options.pop("copies", None))

    names = [n for n in options if has_parameter(classify, n) and n not in LEARNER_OPTIONS]
    classify = bind(classify, **{n: options.pop(n) for n in names if not has_parameter(fit, n)})
    if options.pop("C", None) is not None:
        raise OptionError(f"the classifier {classifier or default!r} has no option C")
    outer_names = (*PIPELINE_OPTIONS, *list_options(classify))
    with suggest_options(outer_names):
        check_options(fit, options, "a fitted extractor" if is_fitted else f"the recipe {name}")
    class_weight = defaults.class_weight
    if class_weight and registry.resolve_classifier(classify).calibrates:
        # Binding applies the default to callers outside the pipeline too.
        classify = bind(classify, **{"class_weight": class_weight} | classify.options)
    run = partial(_run_recipe, layout, outer_names)
    extractor = partial(run, fit, options)
    control = partial(_fit_control, extractor, partial(run, fit_layer, CONTROL))
    if embedding is not None:
        with suggest_options(own_names := list_options(fit_embedding)):
            check_options(learn_filters, sorted(embedding.keys() - own_names), "the embedding")
        extractor, control = (partial(_embed, each, embedding) for each in (extractor, control))
    if callback is not None:
        extractor = partial(call_with_callback, extractor, callback=callback)
    name, with_recipe = defaults.reported_name or name, None if spec.name else rebuild
    return Method(extractor, classify, control, copies, class_weight, name, with_recipe)


def _make_method_with_recipe(
    custom_recipe: Callable[..., Any],
    classifier: str | Classifier | None,
    shape: tuple[int, ...],
    layout: SampleLayout,
    options: dict[str, Any],
    name: str,
) -> Method:
    unused = {
        n: v for n, v in options.items() if not (has_parameter(custom_recipe, n) or "recipe." in n)
    }
    return make_method(name, classifier, shape=shape, layout=layout, **unused)


def _split_embedding_options(options: Options) -> tuple[Options, Options | None]:
    """Return the other `options`, and those of `fit_embedding`, or None if there is none."""
    others = {n: v for n, v in options.items() if n.partition(".")[0] != "embedding"}
    dotted = {n.partition(".")[2]: v for n, v in options.items() if n.startswith("embedding.")}
    embedding = options.get("embedding", bool(dotted))
    if not (embedding is None or isinstance(embedding, bool | Mapping)):
        raise OptionError(f"embedding must be True or a dict of options, got {embedding!r}")
    if embedding is None or embedding is False:
        return others, None
    return others, _bind_component_options(({} if embedding is True else {**embedding}) | dotted)


def _embed(recipe: FitExtractor, options: Options, key: Array, samples: AnyArray) -> Extractor:
    return fit_embedding(key, recipe(key, samples), samples, **options)


def _bind_component_options(options: dict[str, Any]) -> dict[str, Any]:
    for dotted in [name for name in options if "." in name]:
        kind, _, name = dotted.partition(".")
        default = {"objective": "sparse-filtering", "augmentation": "shift"}.get(kind)
        component = options.get(kind, default)
        if component is None or (kind == "pooling" and isinstance(component, str)):
            raise OptionError(f"{dotted} requires the option {kind} to be set to a function")
        component = registry.find_component(kind, component)
        check_options(component, [name], f"the {kind}")
        options[kind] = partial(component, **{name: options.pop(dotted)})
    if "objective" in options:
        options["objective"] = registry.find_component("objective", options["objective"])
    return options


def _make_copies(augmentation: str | Callable[..., Any] | None, count: int | None) -> Copies | None:
    if count == 0 or (augmentation is None and count is None):
        return None
    augment = registry.find_component("augmentation", augmentation or "shift")
    return Copies(bind(augment), check_integer(1 if count is None else count, "copies"))


def select_recipe(options: Mapping[str, Any]) -> RecipeArgument:
    """Return the recipe in `options`; otherwise `paper` if a method option is set, or `auto`."""
    unset = {name for name in ("recipe", "classifier", "C") if options.get(name) is None}
    names = _split_embedding_options({**options})[0].keys() - unset - {*DATA_OPTIONS, "callback"}
    return options["recipe"] if "recipe" in names else "paper" if names else "auto"


def requires_high_resolution(options: Mapping[str, Any]) -> bool:
    """Return whether the recipe that `options` select reads images at a higher resolution."""
    return resolve_recipe(select_recipe(options)).detailed


def get_declared_kind(options: Mapping[str, Any]) -> str | None:
    """Return the sample kind in `options`: `kind`, or else implied by `recipe` or `patch_size`."""
    implied = "signal" if np.shape(options.get("patch_size", 0)) == (1,) else None
    return options.get("kind") or resolve_recipe(select_recipe(options)).kind or implied


def _run_recipe(
    layout: SampleLayout,
    outer_names: tuple[str, ...],
    recipe: Callable[..., Any],
    options: dict[str, Any],
    key: Array,
    samples: AnyArray,
) -> Extractor:
    shape, size = np.shape(samples), options.get("patch_size")
    options, names = options | get_callback_option(recipe), (*outer_names, *list_options(recipe))
    with set_context(DECLARED_LAYOUT, layout._replace(shape=shape[1:])), suggest_options(names):
        if resolve_kind(shape, None, size) == "signal" and has_parameter(recipe, "patch_size"):
            size = size or get_default_patch_size(shape)
        if resolve_kind(shape, None, size) == "signal" and size is not None:
            if np.size(size) != 1:
                raise ValueError(f"patch_size must be one integer for signals, got {size!r}")
            options = options | {"patch_size": tuple(np.ravel(size).tolist())}
        return as_extractor(recipe(key, samples, **options), shape[1:])


def _fit_control(
    recipe: FitExtractor, fallback: FitExtractor, key: Array, samples: AnyArray
) -> Extractor:
    """Run `recipe` with every learner untrained or, if it has no learner, run `fallback`."""
    untrained_results: list[Result] = []
    with set_context(CONTROL_RESULTS, untrained_results), mute_callbacks():
        extractor = recipe(key, samples)
    return extractor if untrained_results else fallback(key, samples)
