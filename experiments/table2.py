"""Table 2 of the paper: small NORB test accuracy, with 12×12 patches. Needs --data-dir."""

import argparse

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    make_paper_variants,
    publish_table,
)

MAX_REPLICATED_SIZE = 200  # larger filter counts use `--large-seeds`
EXTRA_VARIANTS = {
    "fast": {"recipe": "fast"},
    "stereo": {"num_filters": 100},
    "rectifier": {"num_filters": 100, "encoder": "rectifier"},  # selected by `study_norb`
}


def run_table(args, data, variants, seed_count, name):
    """Evaluate `variants` on the test set with `seed_count` seeds, and publish them as `name`."""
    if variants and (args.seed_index or 0) < seed_count:
        options = get_study_options(argparse.Namespace(**vars(args) | {"seeds": seed_count}))
        publish_table(sufl.ablate(data, variants, on_test=True, **options), args.results, name)


if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    add = parser.add_argument
    add("--filters", type=int, nargs="+", default=[100, 200, 400, 800])
    add("--large-seeds", type=int, default=1, help="the seed count above 200 filters")
    add("--extra", choices=EXTRA_VARIANTS, help="evaluate this variant instead of the paper's")
    args = parser.parse_args()
    data = sufl.data.load("smallnorb", args.data_dir, stereo=args.extra == "stereo")
    if args.extra:
        variants = {args.extra: EXTRA_VARIANTS[args.extra]}
        run_table(args, data, variants, args.seeds, f"table2-{args.extra}")
    else:
        small = make_paper_variants([k for k in args.filters if k <= MAX_REPLICATED_SIZE])
        run_table(args, data, small, args.seeds, "table2")
        for size in (k for k in args.filters if k > MAX_REPLICATED_SIZE):  # an hour or so each
            run_table(args, data, make_paper_variants([size]), args.large_seeds, f"table2-{size}")
