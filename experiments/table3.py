"""Table 3 of the paper: test accuracy on groups of ten CASIA classes. Needs --data-dir."""

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    make_paper_variants,
    publish_table,
)

if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--filters", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--groups", type=int, default=3)
    args = parser.parse_args()
    variants = make_paper_variants(args.filters) | {"gradient": {"recipe": "gradient"}}
    for group in range(1, args.groups + 1):
        data = sufl.data.load("casia", args.data_dir, classes=10, seed=group)
        table = sufl.ablate(data, variants, on_test=True, **get_study_options(args))
        publish_table(table, args.results, f"table3-group{group}")
