"""Measure accuracy against the weight decay λ."""

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, load_study_data, publish_table

if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    variants = {f"λ={value:g}": {"weight_decay": value} for value in (0.0, 0.01, 1.0, 10.0, 100.0)}
    table = sufl.ablate(load_study_data(args), variants, **get_study_options(args))
    publish_table(table, args.results, "weight-decay")
