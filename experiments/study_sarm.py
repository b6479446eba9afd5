"""Compare SARM by depth and k, and fixed, random and learned filters at one and two layers.

Models are fitted on 6,000 CIFAR-10 training images and validated on 1,500 others.
"""

import jax
import numpy as np

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    load_study_data,
    publish_table,
    write_results,
)

SARM = {"recipe": "sarm", "num_patches": 30_000}
VARIANTS = {
    "depth 1": SARM | {"depth": 1},
    "depth 2": SARM,
    "depth 3": SARM | {"depth": 3},
    "depth 2, k=0": SARM | {"arm_steps": 0},
    "depth 2, convolutional": SARM | {"convolutional": True},
}
FIXED = {
    "scattering, first order": {"recipe": "scattering", "order": 1},
    "scattering": {"recipe": "scattering"},
    "HMAX": {"recipe": "hmax"},
}


def count_features(options, data):
    def fit_and_extract(x):
        return sufl.extract_features(sufl.fit_extractor(jax.random.key(0), x, **options), x)

    return jax.eval_shape(fit_and_extract, np.float32(data.x_train[:100])).shape[1]


if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    data, variants = load_study_data(args, per_class=750), VARIANTS | FIXED
    table = sufl.ablate(data, variants, **get_study_options(args))
    publish_table(table, args.results, "sarm")
    if table:
        widths = {name: count_features(options, data) for name, options in variants.items()}
        write_results(args.results, "sarm-features", widths)
