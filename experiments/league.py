"""Compare objectives and learners inside ``fast`` on a CIFAR-10 validation set. A rerun resumes.

To add a custom objective, add one line to ``ENTRIES``, or to ``VIEW_ENTRIES``
for an objective on views.
"""

from dataclasses import replace

import jax.numpy as jnp

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    load_study_data,
    load_view_study_data,
    publish_table,
)
from sufl_jax.objectives import l1_penalty, lp_over_lq, sparse_filtering


def normalize_filters(filters):
    return filters / jnp.linalg.norm(filters, axis=1, keepdims=True)


def power_reward_loss(filters, patches):
    """Reward response power: the loss is scale-invariant, so filters may drift to low variance."""
    powers = jnp.sum(
        normalize_filters(filters) @ (patches.T @ patches) * normalize_filters(filters), axis=1
    )
    reward = len(patches) * len(filters) ** 0.5 * jnp.log(powers / len(patches)).mean()
    return sparse_filtering(filters, patches) - 0.03 * reward


def overlap_penalty_loss(filters, patches):
    """Penalize overlap between filters, which the loss does not keep from becoming collinear."""
    overlaps = jnp.sum((normalize_filters(filters) @ normalize_filters(filters).T) ** 2) / len(
        filters
    )
    cost = len(patches) * len(filters) ** 0.5 * jnp.log(overlaps)
    return sparse_filtering(filters, patches) + 0.1 * cost


def make_norm_ratio_loss(p, q):
    return sufl.bind(sparse_filtering, sparsity=sufl.bind(lp_over_lq, p=p, q=q))


ENTRIES = {
    "L2": {},
    "plain": {"learner": "sparse-filtering"},
    "L1": {"objective": sufl.bind(sparse_filtering, penalty=l1_penalty)},
    "l½/l2": {"objective": make_norm_ratio_loss(0.5, 2.0)},
    "l1/l4": {"objective": make_norm_ratio_loss(1.0, 4.0)},
    "loud": {"objective": power_reward_loss},
    "spread": {"objective": overlap_penalty_loss},
    "ICA": {"learner": "ica"},
    "k-means": {"learner": "kmeans"},
    "OMP-1": {"learner": "omp"},
    "random": {"learner": "random"},
}

VIEW_OBJECTIVES = ["info-nce", "vicreg", "slowness", "multiview-sparse-filtering"]
POOLED = {"pooled": True, "cached_views": 2, "max_steps": 500}
VIEW_ENTRIES = {  # options of a middle layer, by default of 64 filters
    "L2": {},
    "L2, 256 filters": {"num_filters": 256},
    **{name: {"objective": name} for name in VIEW_OBJECTIVES},
    **{f"{name}, pooled": {"objective": name} | POOLED for name in VIEW_OBJECTIVES},
}
WINNER = "info-nce, pooled"


def compare_patch_objectives(args):
    data = load_study_data(args, 500)
    shared = {"recipe": "fast", "mirror": True, **get_study_options(args)}
    sizes = {"num_filters": [16, 64, 192]}
    publish_table(sufl.ablate(data, ENTRIES, sweep=sizes, **shared), args.results, "league")
    longer = {name: ENTRIES[name] | {"max_steps": 200} for name in ("L2", "loud", "spread")}
    table = sufl.ablate(data, {"L2, 20 steps": {}} | longer, **shared)
    publish_table(table, args.results, "league-long")


def compare_view_objectives(args):
    variants = {name: {"middle": {"num_filters": 64} | each} for name, each in VIEW_ENTRIES.items()}
    run_view_study(args, variants, "league-views", recipe="fast")


def compare_objectives_in_best(args):
    variants = {name: {"middle_options": VIEW_ENTRIES[name]} for name in ("L2", WINNER)}
    run_view_study(args, variants, "league-best", recipe="best", copies=0)


def run_view_study(args, variants, name, **options):
    shared = get_study_options(args, first_seed=1)  # settings were chosen with seed 0
    shared |= {"mirror": True} | options
    table = sufl.ablate(load_view_study_data(args), variants, on_test=True, **shared)
    publish_table(table and replace(table, scored_on="held-out training"), args.results, name)


STUDIES = {
    "patches": compare_patch_objectives,
    "views": compare_view_objectives,
    "best": compare_objectives_in_best,
}

if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--only", choices=STUDIES, help="only this study")
    args = parser.parse_args()
    for study in [args.only] if args.only else STUDIES:
        STUDIES[study](args)
