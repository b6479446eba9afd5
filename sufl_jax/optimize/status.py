"""The termination status of a fit, as a string and as a traceable numeric code."""

from enum import StrEnum
from typing import Any

import jax
import numpy as np

from sufl_jax.core.validation import Scalar


@jax.tree_util.register_pytree_node_class
class Status(StrEnum):
    """The termination status of a fit. Each member equals its string, and `code` is its index.

    - `"converged"`: the loss changed by less than the tolerance, or the method is not iterative.
    - `"step limit"`: `max_steps` was reached; pass the result as `init` to continue.
    - `"no progress"`: the line search found no lower loss, usually due to float32 rounding.
    - `"not finite"`: the loss or gradient became NaN or infinite; the last finite point is kept.
    - `"zero gradient"`: the initial point is stationary (e.g. all-zero filters); change `init`.

    Inside `jit` and after `vmap`, both `code` and `status == "converged"` are arrays.
    """

    CONVERGED = "converged"
    STEP_LIMIT = "step limit"
    NO_PROGRESS = "no progress"
    NOT_FINITE = "not finite"
    ZERO_GRADIENT = "zero gradient"

    @property
    def code(self) -> Scalar:
        # A float, so that `jax.grad` accepts a pytree that contains a status.
        return vars(self)["codes"] if "codes" in vars(self) else np.float32([*Status].index(self))

    @classmethod
    def from_code(cls, code: Scalar) -> Status:
        """Return the member with this `code`, or a placeholder for batched or traced codes."""
        is_concrete = getattr(code, "shape", None) == () and not isinstance(code, jax.core.Tracer)
        if is_concrete and isinstance(code, jax.Array | np.ndarray | np.floating):
            members = dict(enumerate(cls))
            if code.dtype.kind == "f" and code.item() in members:
                return members[int(code)]
        placeholder = str.__new__(cls, "several")
        vars(placeholder).update(_name_="SEVERAL", _value_=code, codes=code)
        return placeholder

    def __eq__(self, other: object) -> Any:  # type: ignore[override]
        if "codes" in vars(self) and isinstance(other, str):
            return self.code == (other if isinstance(other, Status) else Status(other)).code
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> Any:  # type: ignore[override]
        return (self == other) ^ True

    __hash__ = str.__hash__

    def tree_flatten(self) -> tuple[list[Scalar], None]:
        return [self.code], None

    @classmethod
    def tree_unflatten(cls, _: None, codes: list[Scalar]) -> Status:
        return cls.from_code(codes[0])
