"""Planning, running and caching the cells of an ablation study."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sufl_jax.ablation.cache_key import Key, compute_data_key, compute_source_key, make_method_key
from sufl_jax.ablation.cell import run_cell
from sufl_jax.ablation.jobs import Job, check_job, load_or_compute, select_cells
from sufl_jax.ablation.provenance import describe_option
from sufl_jax.ablation.scores import SCORES, Score
from sufl_jax.ablation.table import Table
from sufl_jax.core.binding import forwards_options
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import check_integer, lookup_option
from sufl_jax.data import Dataset
from sufl_jax.evaluation.scoring import check_test_set, load_source
from sufl_jax.optimize.callbacks import Callback, call_with_callback, check_callback
from sufl_jax.pipeline.options import Method, requires_high_resolution
from sufl_jax.pipeline.stages import configure_method
from sufl_jax.runtime.checkpoints import Store, compute_digest

Options = Mapping[str, Any]
Source = Dataset | str | Path | Callable[..., Dataset]  # a function is called with `detailed=`
NoneInJob = Any  # not None, so that type checkers require no narrowing where `job` is unset
RAW = "raw input"
UNCACHEABLE = "a job cannot store the cell of variant {!r}: {}"


@forwards_options
def ablate(
    data: Source,
    variants: Mapping[str, Options] | None = None,
    *,
    sweep: Mapping[str, Iterable[object]] | None = None,
    labels_per_class: Sequence[int] = (),
    scores: Sequence[str | Score] | Mapping[str, str | Score] = (),
    raw: bool = False,
    seeds: int | Sequence[int] = 3,
    on_test: bool = False,
    cache: str | Path | None = None,
    job: Job | None = None,
    progress: Progress = ignore_progress,
    **shared: Any,
) -> Table | NoneInJob:
    """Evaluate each variant with each seed, and add a random control for each variant.

    For each seed, the variants share patches and initial filters, so differences are paired.

    Args:
        data: A `Dataset`, a name or a path.
        variants: `fit_model` options by variant name, which override those in ``shared``.
        sweep: Values by option name. Every variant runs with every combination of them.
        labels_per_class: Label budgets for the classifier, which share one fit and extraction.
        scores: Scores besides accuracy: ``"balanced-accuracy"``, ``"nearest-neighbours"``,
            ``"clustering"``, ``f(true, predicted)`` or ``f(x_train, y_train, x, y)`` of features;
            and of `extract_codes`, ``"population-sparsity"``, ``"lifetime-sparsity"``,
            ``"dispersal"`` or ``f(codes)``.
        raw: Add a baseline that fits the classifier to the raw samples.
        seeds: A number of seeds, or the distinct seeds.
        on_test: Evaluate on the test set instead of a 20% validation split.
        cache: A directory of completed cells, from which a rerun resumes.
        job: `(index, count)`: compute only that shard of the cells, into ``cache``. With one job
            per seed, each gets one seed. A last call without ``job`` assembles the table.
        shared: `fit_model` options for all variants. The metrics of a `callback` also have the
            `"variant"` and `"seed"`; it is not called for controls and cached cells.

    Returns:
        A `Table` with one row per variant and label budget, or None if ``job`` is set.

    Raises:
        ValueError: An option, seed or score is invalid. Options are checked before any fit.
    """
    seeds = seeds if isinstance(seeds, Iterable) else range(check_integer(seeds, "seeds"))
    seeds = tuple(check_integer(seed, "each item of seeds", 0) for seed in seeds)
    if (job := None if job is None else check_job(job)) and not cache:
        raise ValueError("job requires cache, a directory that all jobs share")
    rows, settings = _expand_sweep({"": {}} if variants is None else variants, sweep or {})
    if not (rows and seeds) or len(set(seeds)) < len(seeds):
        raise ValueError(
            f"expected at least one variant and distinct seeds, got {len(rows)} and {seeds}"
        )
    labels_per_class = sorted({check_integer(n, "labels_per_class") for n in labels_per_class})
    budgets: list[float] = [*labels_per_class] or [math.inf]
    scorers = _resolve_scores(scores)
    options = {name: {"recipe": "paper"} | shared | overrides for name, overrides in rows.items()}
    callbacks = {name: check_callback(options[name].pop("callback", None)) for name in rows}
    datasets = _load_datasets(data, options, on_test)
    methods = {name: configure_method(datasets[name], options[name]) for name in rows}
    keys, controls = _add_controls(methods, datasets)
    for name in rows:
        options.setdefault(controls[name], options[name] | {"untrained": True})
    reference = next(iter(rows))
    if raw:
        datasets[RAW], kind = datasets[reference], options[reference].get("kind")
        options[RAW] = {"recipe": "raw", "classifier": methods[reference].classifier, "kind": kind}
        methods[RAW] = configure_method(datasets[RAW], options[RAW])
        keys[RAW], controls[RAW] = make_method_key(methods[RAW], datasets[RAW]), RAW
    custom_scores = [score for score in scorers.values() if score not in SCORES.values()]
    directory = Store(cache).directory if cache else None
    distinct = {id(each): each for each in datasets.values()}
    data_keys = {n: compute_data_key(each) for n, each in distinct.items() if cache}
    built_in = [getattr(score, "__name__", "") for score in scorers.values()]
    study = {"labels_per_class": labels_per_class, "scores": [*scorers], "on_test": on_test}

    def get_cache_path(name: str, seed: int) -> Path | None:
        if not directory:
            return None
        score_key = [*scorers], built_in, compute_source_key(custom_scores) if custom_scores else ""
        identity = keys[name](), score_key, data_keys[id(datasets[name])], budgets, seed
        return directory / f"cell-{compute_digest(identity, with_backend=False)}.json"

    cells = select_cells([*itertools.product(methods, seeds)], job)
    results = {}
    progress("cells", 0, len(cells))
    for done, (name, seed) in enumerate(sorted(cells, key=lambda cell: seeds.index(cell[1])), 1):
        get_path = partial(get_cache_path, name, seed)
        if job and get_path() != get_path():  # an unpicklable value has a random key
            raise ValueError(UNCACHEABLE.format(name, "it or a score cannot be pickled"))
        method = _attach_callback(methods[name], callbacks.get(name), name, seed)
        run = partial(run_cell, method, datasets[name], seed, budgets, scorers)
        identity = {"variant": name, "seed": seed, "options": options[name]} | study
        path, results[name, seed] = get_path(), load_or_compute(get_path, run, identity)
        if job and not (path and path.exists()):
            raise ValueError(UNCACHEABLE.format(name, "its run changed a variable or an import"))
        progress("cells", done, len(cells))
    if job:
        return None

    table = Table({}, {}, seeds, "test" if on_test else "held-out training", scores=(*scorers,))
    for cell in results.values():
        if cell["environment"] not in table.environments:
            table.environments.append(cell["environment"])
    for (index, budget), name in itertools.product(enumerate(budgets), methods):
        suffix = f", {budget} labels" if labels_per_class else ""
        table.cells[row := name + suffix] = [results[name, seed]["result"][index] for seed in seeds]
        table.options[row] = describe_option(options[name])
        table.controls[row], table.references[row] = controls[name] + suffix, reference + suffix
        table.settings[row] = {"variant": name} | settings.get(name, {})
        table.settings[row] |= {"labels_per_class": budget} if labels_per_class else {}
    return table


def _attach_callback(method: Method, callback: Callback | None, name: str, seed: int) -> Method:
    if callback is None:
        return method

    def report_step(step: int, metrics: dict[str, Any]) -> None:
        callback(step, metrics | {"variant": name, "seed": seed})

    extractor = partial(call_with_callback, method.extractor, callback=report_step)
    return method._replace(extractor=extractor)


def _load_datasets(
    source: Source, options: Mapping[str, Options], on_test: bool
) -> dict[str, Dataset]:
    """Load and split `source` for each variant in `options`; `auto` uses a higher resolution."""
    by_detail: dict[bool, Dataset] = {}
    is_auto = {name: requires_high_resolution(overrides) for name, overrides in options.items()}
    for detailed in sorted(set(is_auto.values()), reverse=True):
        first = by_detail.get(True)
        if first is None or first.pictures == "stretched":
            if callable(source):
                data = source(detailed=detailed)
            else:
                data = load_source(source, next(iter(options.values())), detailed=detailed)
            check_test_set(data := data if on_test else data.hold_out())
        is_paired = first is None or np.array_equal(first.test_names, data.test_names)  # type: ignore[arg-type]
        by_detail[detailed] = data.in_stretches() if is_paired else by_detail[True]
    return {name: by_detail[detailed] for name, detailed in is_auto.items()}


def _expand_sweep(
    variants: Mapping[str, Options], sweep: Mapping[str, Iterable[object]]
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, object]]]:
    """Return the options and swept values for the Cartesian product of `variants` and `sweep`."""
    for option, candidates in sweep.items():
        if isinstance(candidates, str) or not isinstance(candidates, Iterable):
            raise ValueError(f"sweep requires a list of values for {option}, got {candidates!r}")
    rows, settings = {}, {}
    lists = [[_unwrap_scalar(value) for value in values] for values in sweep.values()]
    for name, values in itertools.product(variants, itertools.product(*lists)):
        swept = dict(zip(sweep, values, strict=True))
        labels = {option: getattr(value, "__name__", value) for option, value in swept.items()}
        row = " ".join([name, *(f"{n}={v}" for n, v in labels.items())]).strip() or "default"
        if row in rows:
            raise ValueError(f"duplicate variant name {row!r}; sweep values require distinct names")
        rows[row], settings[row] = {**variants[name], **swept}, labels
    return rows, settings


def _unwrap_scalar(value: object) -> object:
    is_number = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return np.asarray(value).item() if is_number else value


def _resolve_scores(scores: Sequence[str | Score] | Mapping[str, str | Score]) -> dict[str, Score]:
    scores = [scores] if isinstance(scores, str) or callable(scores) else scores
    if isinstance(scores, Mapping):
        pairs = [*scores.items()]
    else:
        pairs = [(getattr(s, "__name__", s if isinstance(s, str) else "score"), s) for s in scores]
    default = ("accuracy", "accuracy")
    pairs = [default, *(pair for pair in pairs if pair != default)]
    if len({name for name, _ in pairs} - {"C", "seconds", "samples"}) < len(pairs):
        raise ValueError(
            f"scores require unique names other than C, seconds and samples, got {[*dict(pairs)]}; "
            "pass them as a dict"
        )
    return {n: lookup_option(s, SCORES, "score") if isinstance(s, str) else s for n, s in pairs}


def _add_controls(
    methods: dict[str, Method], datasets: dict[str, Dataset]
) -> tuple[dict[str, Key], dict[str, str]]:
    """Add the distinct controls to `methods`; return all cache keys and each method's control."""
    keys = {name: make_method_key(method, datasets[name]) for name, method in methods.items()}
    names, controls = {compute_digest(key()): name for name, key in keys.items()}, {}
    for name, method in list(methods.items()):
        key = make_method_key(control := method._replace(extractor=method.control), datasets[name])
        unused = f"random ({name})" if "random" in methods else "random"
        if (label := names.setdefault(compute_digest(key()), unused)) not in methods:
            methods[label], keys[label], datasets[label] = control, key, datasets[name]
        controls[name] = controls[label] = label
    return keys, controls


def accuracy_by_step(
    data: Source,
    steps: Sequence[int],
    *,
    seeds: int | Sequence[int] = 3,
    cache: str | Path | None = None,
    progress: Progress = ignore_progress,
    C: float | None = None,
    **options: Any,
) -> Table | NoneInJob:
    """Return a `Table` of the validation accuracy after each of ``steps`` optimization steps.

    Each seed has one initialization; step 0 is the control. Other arguments are as in `ablate`.
    """
    steps = tuple(sorted({0, *(check_integer(step, "each item of steps", 0) for step in steps)}))
    variants = {f"step {step}": {"max_steps": step} for step in steps}
    table = ablate(data, variants, seeds=seeds, cache=cache, progress=progress, C=C, **options)
    if table is None:
        return None
    cells = {name: table.cells[name] for name in variants}
    return replace(table, cells=cells, controls=dict.fromkeys(cells, "step 0"), steps=steps)
