"""Compare narrow layers with raw pixels on Fashion-MNIST: 3,000 training, 5,000 test images."""

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, publish_table

ONE_SIDED = {"encoder": sufl.bind(sufl.encoders.sigmoid, split=False)}
VARIANTS = {name: {"learner": name} for name in ("random", "omp", "rbm", "autoencoder")}
VARIANTS["rbm, one-sided"] = VARIANTS["rbm"] | ONE_SIDED
VARIANTS["autoencoder, one-sided"] = VARIANTS["autoencoder"] | ONE_SIDED

if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    x, y, *_ = sufl.data.load("fashion-mnist", args.data_dir)
    data = sufl.Dataset(x[:3000], y[:3000], x[3000:8000], y[3000:8000])
    shared = {"num_filters": 48, "patch_size": 8, "raw": True, "on_test": True}
    publish_table(
        sufl.ablate(data, VARIANTS, **shared, **get_study_options(args)), args.results, "fashion"
    )
