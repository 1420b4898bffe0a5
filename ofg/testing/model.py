"""`check_model`. PyMC's side of it registers itself, so that nothing here imports PyMC."""

from collections.abc import Callable, Mapping
from functools import singledispatch
from typing import Any

from ofg.testing.findings import Report, reporting
from ofg.testing.subject import Tolerance


def check_model(
    model: Any,
    *,
    initvals: Mapping[Any, Any] | None = None,
    nuts_sampler: str | None = None,
    rtol: float = 1e-4,
    atol: float = 0.0,
    seed: int = 0,
) -> Report:
    """Check the gradient that a sampler will call, at the model's initial point and at jittered and far-out points.

    Parameters
    ----------
    model : pymc.Model
        Its discrete variables are held at their initial values.
    initvals : mapping, optional
        Values for the initial point, as for `pm.sample`. Give the point at which a sampler failed.
    nuts_sampler : {"pymc", "nutpie", "numpyro", "blackjax"}, optional
        Whose compiled function to check. By default, that of the sampler that `pm.sample` would take.
    rtol, atol : float
        The relative and absolute error allowed on top of the finite differences' own.
    seed : int
        For the points and directions.

    Returns
    -------
    Report
        `checked` lists the points that passed. Each entry of `unchecked` also gives an `UncheckedWarning`.

    Raises
    ------
    CheckFailed
        If the log density is not finite at the initial point, or the gradient is wrong or not finite at any point
        that has a density. It names the term, the parameter, the first bad row, the op and its source line.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.testing import check_model
    >>> with pm.Model() as model:
    ...     scale = pm.HalfNormal("scale")
    ...     y = pm.Normal("y", 0, scale, observed=[0.3, -1.2])
    >>> check_model(model, nuts_sampler="pymc").checked[0]
    'the initial point'
    """
    check, tolerance = checker_for(model), Tolerance(rtol, atol)
    with reporting(seed) as report:
        check(model, initvals, nuts_sampler, tolerance, report)
    return report


@singledispatch
def checker_for(model: Any) -> Callable[..., None]:
    raise TypeError(f"check_model needs a pymc.Model, not {type(model).__name__}.")
