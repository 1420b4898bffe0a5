"""The default transform of a censored variable that is not observed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform, Transform

from ofg.distributions.censored_rv import CensoredMixtureRV
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.study import Study

_LINE = (None, None)
_SUPPORTS: dict[type, tuple[Any, Any]] = {LogTransform: (0, None), LogOddsTransform: (0, 1)}


class BeforeLimits(Transform):
    """A sampler never lands on the point mass at a limit. So it moves the uncensored value, which is then clipped."""

    ndim_supp = 0

    def __init__(self, op: CensoredMixtureRV, inner: Transform | None) -> None:
        self._op, self._inner = op, inner
        self.name = "uncensored" if inner is None else inner.name

    def _uncensored(self, value: Any, *inputs: Any) -> Any:
        return value if self._inner is None else self._inner.backward(value, *inputs)

    def forward(self, value: Any, *inputs: Any) -> Any:
        return value if self._inner is None else self._inner.forward(value, *inputs)

    def backward(self, value: Any, *inputs: Any) -> Any:
        _, columns = self._op.read(*inputs)
        return pt.clip(self._uncensored(value, *inputs), columns["lower"], columns["upper"]).astype(value.dtype)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """What turns the clipped value's log probability into the density of the value that the sampler moves."""
        mixture, study = self._op.study(*inputs)
        density = Likelihood(self._uncensored(value, *inputs), mixture, Study(truncation=study.truncation)).logp()
        clipped = Likelihood(self.backward(value, *inputs), mixture, study).logp()
        correction = pt.switch(pt.isinf(clipped), 0, density - clipped)
        return correction if self._inner is None else correction + self._inner.log_jac_det(value, *inputs)


def _bounds(of_whole: Callable[..., Any], is_batched: bool, whole: Any, *columns: Any) -> list[Any]:
    """PyMC leaves the components' axis on a batched mixture's bounds. The widest ones hold every component."""
    bounds = zip(of_whole(*whole.owner.inputs), (pt.min, pt.max), strict=True)
    return [widest(bound, -1) if is_batched and np.ndim(bound) else bound for bound, widest in bounds]


def _within_truncation(op: CensoredMixtureRV, inner: Transform | None, *inputs: Any) -> list[Any]:
    support = inner.args_fn(*inputs) if isinstance(inner, IntervalTransform) else _SUPPORTS.get(type(inner), _LINE)
    truncation = op.study(*inputs)[1].truncation
    sides = zip(support, (truncation.low, truncation.high), (pt.maximum, pt.minimum), strict=True)
    return [own if bound is None else bound if own is None else tighter(own, bound) for own, bound, tighter in sides]


@_default_transform.register(CensoredMixtureRV)
def _transform(op: CensoredMixtureRV, rv: Any) -> Transform | None:
    whole, (mixture, study) = rv.owner.inputs[0], op.study(*rv.owner.inputs)
    if mixture.is_discrete or mixture.has_point_mass or study.describes_rows:
        return None
    if isinstance(inner := _default_transform(whole.owner.op, whole), IntervalTransform):
        inner = IntervalTransform(partial(_bounds, inner.args_fn, mixture.is_batched))
    if study.truncation.columns:
        inner = IntervalTransform(partial(_within_truncation, op, inner))
    return BeforeLimits(op, inner) if study.censoring.columns else inner
