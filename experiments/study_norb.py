"""Compare learned and random filters on held-out objects of small NORB. Needs --data-dir."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from tabulate import tabulate

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, publish_table
from experiments.norb_instances import load_instances
from sufl_jax import plots
from sufl_jax.core.splits import rank_within_class
from sufl_jax.learners.filtering import learn_filters, random_filters
from sufl_jax.learners.traits import declares

PATCH_COUNT, PATCH_SIZE, FOLD_COUNT = 10_000, 12, 5
MAIN_SCORE, SINGLE_FOLD = "new objects, C=0.03", "last fold, selected C"


@declares(control=random_filters)
def learn_on_textured(key, patches, num_filters, max_steps=200):
    """Learn on the third of `patches` with the highest contrast, which excludes the background."""
    indices = jnp.argsort(-jnp.linalg.norm(patches, axis=1))[: len(patches) // 3]
    return learn_filters(key, patches[indices], num_filters, max_steps=max_steps)


@declares(control=random_filters)
def learn_and_transform(key, patches, num_filters, transform):
    """Learn filters, then replace each square `kernel` by `transform(key, kernel)`."""
    result = learn_filters(key, patches, num_filters)
    keys = jax.random.split(jax.random.fold_in(key, 3), num_filters)
    kernels = jax.vmap(transform)(keys, result.filters.reshape(-1, PATCH_SIZE, PATCH_SIZE))
    return replace(result, filters=kernels.reshape(num_filters, -1))


def randomize_phase(key, kernel):
    """Spread `kernel` over the whole window, and preserve its power spectrum."""
    noise = jnp.fft.fft2(jax.random.normal(key, kernel.shape))
    return jnp.fft.ifft2(jnp.fft.fft2(kernel) * noise / abs(noise)).real


def rotate_randomly(key, kernel):
    """Rotate `kernel` about its energy centroid, which preserves its size and position."""
    kernel = kernel - jnp.median(kernel)
    rows, columns = jnp.indices(kernel.shape)
    points = rows + 1j * columns
    center = jnp.sum(points * kernel**2) / jnp.sum(kernel**2)
    source = center + (points - center) * jnp.exp(2j * jnp.pi * jax.random.uniform(key))
    return map_coordinates(kernel, [source.real, source.imag], order=1)


TEXTURED = {"learner": learn_on_textured, "num_patches": 3 * PATCH_COUNT}
VARIANTS = {
    "paper": {},
    "10 steps": {"max_steps": 10},
    "25 steps": {"max_steps": 25},
    "75 steps": {"max_steps": 75},
    "whitening": {"whiten": True},
    "whitening, 10 steps": {"whiten": True, "max_steps": 10},
    "no contrast normalization": {"contrast": False},
    "rectifier encoder": {"encoder": "rectifier"},
    "textured patches": TEXTURED,
    "textured patches, 25 steps": TEXTURED | {"max_steps": 25},
    "random phase": {"learner": partial(learn_and_transform, transform=randomize_phase)},
    "random rotation": {"learner": partial(learn_and_transform, transform=rotate_randomly)},
}


def cross_validate(folds, C, x_train, y_train, x, y):
    """Return the SVM's mean accuracy over `folds`, which index the rows of `x_train`, then `x`."""
    features, labels = np.concatenate([x_train, x]), np.concatenate([y_train, y])
    accuracies = []
    for mask in folds == np.unique(folds)[:, None]:
        svm = sufl.fit_svm(features[~mask], labels[~mask], C=C)
        predicted = np.take(svm.classes, np.argmax(svm(features[mask]), axis=1))
        accuracies.append(np.mean(predicted == labels[mask]))
    return np.mean(accuracies)


def compute_rank_fraction(x_train, y_train, x, y):
    """Return the fraction of principal components with 99% of the standardized variance."""
    variances = np.linalg.eigvalsh(np.corrcoef(x_train.T))[::-1]
    return (np.searchsorted(np.cumsum(variances), 0.99 * variances.sum()) + 1) / len(variances)


def load_subset(directory, per_instance, cache):
    """Return training images with the last instances as `x_test`, the scores, and the source."""
    data = sufl.data.load("smallnorb", directory, stereo=True)
    instances, source = load_instances(directory, data.x_train, data.y_train, cache)
    objects = FOLD_COUNT * np.unique(data.y_train, return_inverse=True)[1] + instances
    ranks = rank_within_class(objects, 0)[0]
    indices = np.flatnonzero(ranks < per_instance)
    indices = indices[np.argsort(instances[indices], kind="stable")]
    instances, ranks = instances[indices], ranks[indices]
    images = data.x_train[indices, :, :, ranks % 2, None]  # one camera of each pair
    subset = sufl.Dataset.from_training_set(images, data.y_train[indices])
    scores = {
        MAIN_SCORE: partial(cross_validate, instances, 0.03),
        "new objects, C=1": partial(cross_validate, instances, 1.0),
        "same objects, C=1": partial(cross_validate, ranks % FOLD_COUNT, 1.0),
        "rank fraction": compute_rank_fraction,
    }
    return subset.split(instances == FOLD_COUNT - 1), scores, source


def publish_scores(table, directory):
    """Publish `table` with `MAIN_SCORE` as its accuracy, and the gains of every score."""
    cells = {
        name: [c | {"accuracy": c[MAIN_SCORE], SINGLE_FOLD: c["accuracy"]} for c in records]
        for name, records in table.cells.items()
    }
    scores = [name for name in table.scores if name != MAIN_SCORE]
    table = replace(table, cells=cells, scores=(*scores, SINGLE_FOLD), over_samples=False)
    publish_table(table, directory, "norb")
    rows = [
        [name, *(table.difference(name, control, s).format_percent("+") for s in table.scores)]
        for name, control in table.controls.items()
        if name != control
    ]
    text = tabulate(rows, ["minus its control", *table.scores], "github", disable_numparse=True)
    (directory / "norb-gains.txt").write_text(f"{text}\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--per-instance", type=int, default=100, help="images of each object")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, metavar="NAME")
    args = parser.parse_args()
    data, scores, source = load_subset(args.data_dir, args.per_instance, args.cells)
    variants = {name: VARIANTS[name] for name in args.variants}
    options = {"scores": scores, "num_patches": PATCH_COUNT} | get_study_options(args)
    if table := sufl.ablate(data, variants, on_test=True, **options):
        table = replace(table, scored_on=f"held-out training ({source} instances)")
        publish_scores(table, args.results)
        layer = sufl.fit_layer(jax.random.key(0), data.x_train, num_patches=PATCH_COUNT)
        plots.save_figure(plots.plot_filters(layer), args.results / "norb-filters.png")
