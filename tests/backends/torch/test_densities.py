"""PyMC's own log-densities and distribution functions."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor import grad

from tests.backends.torch.support import assert_matches_python

pm = pytest.importorskip("pymc")

a, b = pt.dscalars("ab")
REALS, COUNTS = np.array([0.1, 0.45, 0.9]), np.array([0, 1, 3])
TWO_POSITIVE = "Normal LogNormal Cauchy Laplace Logistic Gumbel Gamma InverseGamma Weibull Beta Wald Kumaraswamy"
DISTRIBUTIONS = {
    **{name: (lambda name=name: getattr(pm, name).dist(a, b), REALS) for name in TWO_POSITIVE.split()},
    "StudentT": (lambda: pm.StudentT.dist(a, sigma=b), REALS),
    "HalfNormal": (lambda: pm.HalfNormal.dist(a * b), REALS),
    "Exponential": (lambda: pm.Exponential.dist(a * b), REALS),
    "Poisson": (lambda: pm.Poisson.dist(a * b), COUNTS),
    "Binomial": (lambda: pm.Binomial.dist(5, a / b), COUNTS),
    "NegativeBinomial": (lambda: pm.NegativeBinomial.dist(a, b), COUNTS),
}
WITHOUT_CDF = {
    "TruncatedNormal": (lambda: pm.TruncatedNormal.dist(a, b, lower=0, upper=4), REALS),
    "SkewNormal": (lambda: pm.SkewNormal.dist(alpha=a, sigma=b), REALS),
    "VonMises": (lambda: pm.VonMises.dist(a, b), REALS),
    "BetaBinomial": (lambda: pm.BetaBinomial.dist(a, b, 5), COUNTS),
    "Categorical": (lambda: pm.Categorical.dist(logit_p=pt.stack([a, b, -a, a * b])), COUNTS),
    "Multinomial": (lambda: pm.Multinomial.dist(4, pt.special.softmax(pt.stack([a, b, -a]))), COUNTS),
    "Dirichlet": (lambda: pm.Dirichlet.dist(pt.stack([a, b, a])), REALS / REALS.sum()),
    "MvNormal": (lambda: pm.MvNormal.dist(pt.zeros(3), a + b * pt.eye(3)), REALS),
    "NormalMixture": (lambda: pm.NormalMixture.dist([0.3, 0.7], pt.stack([a, -a]), b), REALS),
}


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", DISTRIBUTIONS | WITHOUT_CDF)
def test_value_and_gradient_match_python(name):
    make, points = (DISTRIBUTIONS | WITHOUT_CDF)[name]
    value = pt.vector(dtype=points.dtype)
    terms = [function(make(), value) for function in (pm.logp, pm.logcdf)[: 1 + (name in DISTRIBUTIONS)]]
    gradients = grad(sum(term.sum() for term in terms), [a, b])
    assert_matches_python([a, b, value], [*terms, *gradients], [1.3, 2.1, points])
