"""Measure accuracy against the number of L-BFGS steps, with and without whitening."""

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, load_study_data, publish_table

if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    data, steps = load_study_data(args), [5, 10, 25, 50, 100, 200]
    for name, whiten in [("steps", False), ("steps-whitened", True)]:
        table = sufl.accuracy_by_step(data, steps, whiten=whiten, **get_study_options(args))
        publish_table(table, args.results, name)
