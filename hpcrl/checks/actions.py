"""Says how widely a new run's first continuous actions spread, in the env's own units."""

import numpy as np

from hpcrl.learning.algorithm import Algorithm
from hpcrl.models.distributions import Distribution


def first_spread(algorithm: Algorithm) -> str | None:
    """Returns a line for `hpcrl check`, or None if model.initial_std has no say in the actions."""
    actions, distribution = algorithm.spec.actions, getattr(algorithm.model, "distribution", None)
    if not (actions.numbers and isinstance(distribution, Distribution)):
        return None
    scaled = distribution.log_std.exp().numpy(force=True)
    own = scaled * np.hstack([part.scaling().scale for part in actions.parts if not part.choices])
    return (
        f"the first have a standard deviation of {_span(own)} in the env's units, as model.initial_std is "
        f"{_span(scaled)}"
    )


def _span(values: np.ndarray) -> str:
    low, high = f"{values.min():.3g}", f"{values.max():.3g}"
    return low if low == high else f"{low} to {high}"
