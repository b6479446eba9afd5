"""Measure the effect of the activation, whitening and pooling on accuracy."""

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, load_study_data, publish_table
from sufl_jax.objectives import log_activation, rectifier, sparse_filtering

VARIANTS = {
    "paper": {"weight_decay": 0.01},
    "rectifier in objective": {"objective": sufl.bind(sparse_filtering, activation=rectifier)},
    "log in objective": {"objective": sufl.bind(sparse_filtering, activation=log_activation)},
    "rectifier encoder": {"encoder": "rectifier"},
    "whitening": {"whiten": True},
    "max pooling": {"pooling": "max"},
    "3×3 pooling": {"grid": 3},
}

if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    publish_table(
        sufl.ablate(load_study_data(args), VARIANTS, **get_study_options(args)),
        args.results,
        "parts",
    )
