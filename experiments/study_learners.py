"""Compare every learner at K = 400 with its random control."""

import sufl_jax as sufl
from experiments.common import build_study_parser, get_study_options, load_study_data, publish_table
from sufl_jax.registry import COMPONENTS

if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    data = load_study_data(args, per_class=1000)
    variants = {name: {"learner": name} for name in COMPONENTS["learner"]}
    table = sufl.ablate(
        data, variants, num_filters=400, num_patches=30_000, **get_study_options(args)
    )
    publish_table(table, args.results, "learners")
