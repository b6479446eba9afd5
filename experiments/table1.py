"""Table 1 of the paper: CIFAR-10 test accuracy with plain, L2-regularized and random filters."""

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    make_paper_variants,
    publish_table,
)

if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--filters", type=int, nargs="+", default=[100, 200, 400, 800])
    args = parser.parse_args()
    data = sufl.data.load("cifar10", args.data_dir)
    table = sufl.ablate(
        data, make_paper_variants(args.filters), on_test=True, **get_study_options(args)
    )
    publish_table(table, args.results, "table1")
