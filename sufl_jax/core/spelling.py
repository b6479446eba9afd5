"""Suggestions for misspelled names. The command's parser imports this module without JAX."""

import difflib
from collections.abc import Collection, Iterable


def format_suggestion(
    names: Iterable[object], candidates: Collection[str], prefix: str = ""
) -> str:
    """Return a question that names the closest of `candidates` to each of `names`, if any is close.

    >>> format_suggestion(["n_filters", "depth"], ["num_filters", "num_patches"])
    '; did you mean num_filters?'
    """
    misspelled = [str(name).lower() for name in names if name not in candidates]
    by_lowercase = {candidate.lower(): prefix + candidate for candidate in candidates}
    matches = [m for n in misspelled for m in difflib.get_close_matches(n, by_lowercase, 1, 0.7)]
    return f"; did you mean {', '.join(by_lowercase[m] for m in matches)}?" if matches else ""
