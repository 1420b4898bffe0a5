"""Random censored, truncated, mixed, nested and transformed PyMC distributions, with and without `enable()`.

mpmath says where stock's result is accurate. As a program: `random_models START STOP [MODE]`.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import ancestors

import ofg
from ofg.distributions import LogLogistic
from tests import support
from tests.gradients import exact_families as exact

N_PARAMETERS, N_ROWS = 4, 6
# On the Python linker, stock's fused loops round some results to float32, and its in-place rewrites take minutes.
MODE = support.REWRITTEN.excluding("fusion", "inplace")


@dataclass
class Law:
    """`build(t)` is PyMC's variable. `exact(t, row, x)` is the density at x, the mass at x, P(X <= x) and P(X > x)."""

    text: str
    build: Callable
    exact: Callable
    limits: list = field(default_factory=list)  # by row, values at which something happens


def continuous(terms, is_positive=False):
    def law(x, a, b):
        density, below, above = (0, 0, 1) if is_positive and x <= 0 else terms(x, a, b)
        return density, 0, below, above

    return law


def counts(terms):
    def law(x, a, b):
        mass, below, above = (0, 0, 1) if x < 0 else terms(mp.floor(x), a, b)
        return 0, mass * (x == mp.floor(x)), below, above

    return law


def laplace(x, a, b):
    tail = mp.exp(-abs(x - a) / b) / 2
    return (tail / b, tail, 1 - tail) if x < a else (tail / b, 1 - tail, tail)


def binomial(x, a, b):
    p = a / (a + 4 * b)
    masses = [mp.binomial(12, k) * p**k * (1 - p) ** (12 - k) for k in range(13)]
    return sum(masses[int(x) : int(x) + 1]), sum(masses[: int(x) + 1]), sum(masses[int(x) + 1 :])


def symbolic_log_normal(a, b):
    return pm.CustomDist.dist(a, b, dist=lambda a, b, size: pt.exp(pm.Normal.dist(a, b, size=size)))


def handwritten_logistic(a, b):
    return pm.CustomDist.dist(
        a,
        b,
        logp=lambda x, a, b: pm.logp(pm.Logistic.dist(a, b), x),
        logcdf=lambda x, a, b: -pt.softplus((a - x) / b),
    )


# Each of two positive numbers.
CONTINUOUS = {
    "normal": (pm.Normal.dist, continuous(exact.normal)),
    "log_normal": (pm.LogNormal.dist, continuous(exact.log_normal, True)),
    "weibull": (pm.Weibull.dist, continuous(exact.weibull, True)),
    "exponential": (
        lambda a, b: pm.Exponential.dist(a / b),
        continuous(lambda x, a, b: exact.weibull(x, 1, b / a), True),
    ),
    "gamma": (pm.Gamma.dist, continuous(lambda x, a, b: exact.gamma(x, a, 1 / b), True)),
    "logistic": (pm.Logistic.dist, continuous(exact.logistic)),
    "student_t": (
        lambda a, b: pm.StudentT.dist(3 * a, mu=1.0, sigma=b),
        continuous(lambda x, a, b: exact.student_t(x, 3 * a, 1, b)),
    ),
    "laplace": (pm.Laplace.dist, continuous(laplace)),
    "gumbel": (pm.Gumbel.dist, continuous(exact.gumbel)),
    "half_normal": (
        lambda a, b: pm.HalfNormal.dist(a * b),
        continuous(lambda x, a, b: exact.half_normal(x, 0, a * b), True),
    ),
    "inverse_gamma": (pm.InverseGamma.dist, continuous(exact.inverse_gamma, True)),
    "wald": (pm.Wald.dist, continuous(lambda x, a, b: exact.wald(x, a, b, 0), True)),
    "log_logistic": (LogLogistic.dist, continuous(exact.log_logistic, True)),
    "symbolic": (symbolic_log_normal, continuous(exact.log_normal, True)),
    "handwritten": (handwritten_logistic, continuous(exact.logistic)),
}
COUNTS = {
    "poisson": (lambda a, b: pm.Poisson.dist(3 * a * b), counts(lambda x, a, b: exact.poisson(x, 3 * a * b))),
    "negative_binomial": (
        lambda a, b: pm.NegativeBinomial.dist(mu=3 * a, alpha=b),
        counts(lambda x, a, b: exact.negative_binomial(x, b, mp.log(b / (3 * a)))),
    ),
    "binomial": (lambda a, b: pm.Binomial.dist(12, a / (a + 4 * b)), counts(binomial)),
    "geometric": (
        lambda a, b: pm.Geometric.dist(b / (a + b)),
        counts(lambda x, a, b: exact.geometric(x, mp.log(b / a)) if x else (0, 0, 1)),
    ),
}


class Draw:
    """One seed's choices."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_discrete = self.chance(0.3)
        self.families = COUNTS if self.is_discrete else CONTINUOUS
        self.shape = self.pick([(N_ROWS,)] * 3 + [(N_ROWS // 2, 2)])
        self.point = self.rng.normal(0, 0.4, N_PARAMETERS)

    def chance(self, p):
        return self.rng.random() < p

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def data(self, by_row):
        """A function that puts the column in the open model."""
        name, values = self.chance(0.25) and f"data{self.rng.integers(10**9)}", np.reshape(by_row, self.shape)
        return lambda: in_model(name, values) if name else values

    def parameter(self):
        """A positive number, for PyTensor and for mpmath."""
        i, j = self.rng.integers(N_PARAMETERS, size=2).tolist()
        offset, covariate = self.rng.normal(0.2, 0.3), self.rng.normal(0, 0.5, N_ROWS)
        if self.chance(0.75):
            return lambda t: pt.exp(t[i] + offset), lambda t, row: mp.exp(t[i] + offset)
        column = self.data(covariate)
        return lambda t: pt.exp(t[i] + t[j] * column()), lambda t, row: mp.exp(t[i] + t[j] * covariate[row])

    def limit(self, low, high, infinity, may_be_absent=True):
        """For PyTensor, and by row."""
        if may_be_absent and self.chance(0.3):
            return lambda: None, np.full(N_ROWS, infinity)
        step = 1 if self.is_discrete else 0.25
        values = (
            step * self.rng.integers(low / step, high / step + 1, N_ROWS) * self.pick([1] * 5 + [1 + 7 * (low > 2)])
        )
        if self.chance(0.6):
            return lambda: values[0], np.full(N_ROWS, values[0])
        if self.chance(0.3):
            values = np.where(self.rng.random(N_ROWS) < 0.3, infinity, values)
        return self.data(values), values

    def limits(self):
        if self.chance(0.5):
            return self.limit(1, 2, -np.inf), self.limit(3, 7, np.inf, False)
        return self.limit(1, 2, -np.inf, False), self.limit(3, 7, np.inf)

    def leaves(self, n):
        """Of one family, and a function that builds them as one batched distribution."""
        (dist, law), parameters = self.families[name := self.pick(list(self.families))], []

        def leaf():
            parameters.append([(a := self.parameter())[0], (b := self.parameter())[0]])
            return Law(name, lambda t: dist(a[0](t), b[0](t)), lambda t, row, x: law(x, a[1](t, row), b[1](t, row)))

        def batched(t):
            return dist(*(side_by_side([part(t) for part in same]) for same in zip(*parameters, strict=True)))

        return [leaf() for _ in range(n)], batched

    def weights(self, n):
        shares, kind = [self.parameter() for _ in range(n)], self.pick(["softmax", "quotient", "sigmoid"])

        def build(t):
            stacked = side_by_side([share(t) for share, _ in shares])
            if kind == "sigmoid" and n == 2:
                first = pt.sigmoid(pt.log(stacked[..., 0] / stacked[..., 1]))
                return pt.stack([first, 1 - first], -1)
            return (
                pt.special.softmax(pt.log(stacked), -1) if kind == "softmax" else stacked / stacked.sum(-1)[..., None]
            )

        return build, lambda t, row: [share(t, row) / sum(s(t, row) for _, s in shares) for _, share in shares]

    def mixture(self, depth, limits=None):
        """With `limits`, of components that are each censored at those."""
        n, batched = self.pick([2, 2, 3]), None
        if self.chance(0.3):
            parts, batched = self.leaves(n)
            batched = batched if depth == 2 and parts[0].text != "symbolic" else None  # or PyMC takes minutes
        else:
            parts = [self.component(depth - 1) for _ in range(n)]
        if limits:
            parts, batched = [censored(part, *(self.limits() if self.chance(0.05) else limits)) for part in parts], None
        w, exact_w = self.weights(n)
        return Law(
            f"{'batched ' * bool(batched)}mixture({', '.join(part.text for part in parts)})",
            lambda t: pm.Mixture.dist(w(t), batched(t) if batched else [part.build(t) for part in parts]),
            lambda t, row, x: weighted(exact_w(t, row), [part.exact(t, row, x) for part in parts]),
            [limit for part in parts for limit in part.limits],
        )

    def with_zeros(self):
        (psi, exact_psi), (a, exact_a), (b, exact_b) = self.weights(2), self.parameter(), self.parameter()
        name = "poisson" if self.is_discrete else self.pick(["log_normal", "gamma"])
        law, is_hurdle = self.families[name][1], self.chance(0.5)

        def build(t):
            if self.is_discrete:
                return (pm.HurdlePoisson if is_hurdle else pm.ZeroInflatedPoisson).dist(psi(t)[..., 0], 3 * a(t) * b(t))
            return (pm.HurdleGamma if name == "gamma" else pm.HurdleLogNormal).dist(psi(t)[..., 0], a(t), b(t))

        rest = Law(name, None, lambda t, row, x: law(x, exact_a(t, row), exact_b(t, row)))
        if self.is_discrete and is_hurdle:
            rest = truncated(rest, (None, np.ones(N_ROWS)), (None, np.full(N_ROWS, np.inf)))

        def terms(t, row, x):
            return weighted(exact_psi(t, row), [rest.exact(t, row, x), (0, x == 0, x >= 0, x < 0)])

        return Law("with zeros", build, terms, [np.zeros(N_ROWS)])

    def component(self, depth):
        kind = self.pick(["leaf"] * 8 + ["truncated", "truncated", "zeros"] + ["censored", "mixture"] * (depth > 0))
        if kind == "censored":
            return censored(self.component(depth - 1), *self.limits())
        if kind in ("mixture", "zeros"):
            return self.mixture(depth) if kind == "mixture" else self.with_zeros()
        (leaf,), _ = self.leaves(1)
        if kind == "truncated":
            return truncated(leaf, self.limit(0, 1, -np.inf, False), self.limit(5, 9, np.inf))
        return leaf

    def law(self):
        kind = self.pick(["censored mixture", "mixture of censored", "censored", "other"])
        if kind.startswith("censored"):
            law = censored(self.mixture(2) if "mixture" in kind else self.component(0), *self.limits())
        else:
            law = self.component(2) if kind == "other" else self.mixture(2, self.limits())
        for _ in range(self.pick([0, 0, 0, 1, 1, 2])):
            if self.chance(0.4):
                law = censored(law, *self.limits())
            elif self.chance(0.5) and "moved" not in law.text and "batched" not in law.text:
                law = self.beside(law)
            elif not self.is_discrete:
                law = moved(law, self.pick([1.0, 1.0, 2.0, -1.0]), self.pick([0.5, -1.0, 6.0]), self.shape)
        return law

    def beside(self, law):
        (leaf,), _ = self.leaves(1)
        w, exact_w = self.weights(2)
        return Law(
            f"mixture({law.text}, {leaf.text})",
            lambda t: pm.Mixture.dist(w(t), [law.build(t), leaf.build(t)]),
            lambda t, row, x: weighted(exact_w(t, row), [law.exact(t, row, x), leaf.exact(t, row, x)]),
            law.limits,
        )

    def values(self, law):
        """For each row: at a limit, a hair from one, or elsewhere, as long as it is possible."""

        def candidate(row):
            limit = self.pick(law.limits)[row] if law.limits else np.inf
            if np.isfinite(limit) and self.chance(0.55):
                return limit + self.pick([0] * 4 + [1e-9, -1e-9]) * (not self.is_discrete)
            return self.rng.integers(0, 9) if self.is_discrete else self.rng.uniform(-7, 9)

        def possible(row):
            tried = [float(candidate(row)) for _ in range(40)]
            return next((x for x in tried if probability(law, self.point.tolist(), row, x, "logp") > 0), tried[0])

        return np.array([possible(row) for row in range(N_ROWS)], int if self.is_discrete else float)


def in_model(name, values):
    model = pm.modelcontext(None)
    return model[name] if name in model else pm.Data(name, values)


def side_by_side(parts):
    return pt.stack(pt.broadcast_arrays(*parts), -1)


def weighted(weights, terms):
    return [sum(w * term for w, term in zip(weights, same, strict=True)) for same in zip(*terms, strict=True)]


def at(law, t, row, x):
    return (0, 0, x > 0, x < 0) if mp.isinf(x) else law.exact(t, row, mp.mpf(float(x)))


def censored(law, lower, upper):
    def build(t):
        inner, limits = law.build(t), (lower[0](), upper[0]())
        if "moved" in law.text:  # which is no distribution, to PyMC
            return pt.clip(inner, *(inner if limit is None else limit for limit in limits))
        return pm.Censored.dist(inner, *limits)

    def terms(t, row, x):
        low, high = float(lower[1][row]), float(upper[1][row])
        if not low <= x <= high:
            return 0, 0, x > high, x < low
        density, mass, below, above = law.exact(t, row, x)
        if x == high:
            return 0, mass + above, 1, 0
        return (0, below, below, above) if x == low else (density, mass, below, above)

    return Law(f"censored({law.text})", build, terms, [*law.limits, *[lower[1], upper[1]] * 2])


def truncated(law, lower, upper):
    def terms(t, row, x):
        low, high = float(lower[1][row]), float(upper[1][row])
        if not low <= x <= high:
            return 0, 0, x > high, x < low
        (_, at_low, _, above_low), above_high = at(law, t, row, low), at(law, t, row, high)[3]
        density, mass, _, above = law.exact(t, row, x)
        total = at_low + above_low - above_high
        return density / total, mass / total, (at_low + above_low - above) / total, (above - above_high) / total

    return Law(f"truncated({law.text})", lambda t: pm.Truncated.dist(law.build(t), lower[0](), upper[0]()), terms)


def sized(variable, shape):
    return change_dist_size(variable, shape) if isinstance(variable.owner.op, MeasurableOp) else variable


def moved(law, scale, shift, shape):
    def terms(t, row, x):
        density, mass, below, above = law.exact(t, row, (x - shift) / scale)
        return density / abs(scale), mass, *((below, above) if scale > 0 else (above + mass, below - mass))

    limits = [scale * limit + shift for limit in law.limits]
    return Law(f"moved({law.text})", lambda t: scale * sized(law.build(t), shape) + shift, terms, limits)


def probability(law, t, row, x, function):
    """A mixture adds one component's mass to another's density, as PyMC's does."""
    density, mass, below, above = at(law, t, row, x)
    return mp.mpf({"logcdf": below, "logccdf": above}.get(function, density + mass))


def exact_results(law, point, values, function):
    """Each row's log probability, and then the gradient of their sum."""

    def rows(t):
        return [mp.log(max(probability(law, t, row, x, function), 0)) for row, x in enumerate(values.tolist())]

    point, step = mp.matrix(point.tolist()), mp.mpf(10) ** -15
    directions = [step * mp.eye(N_PARAMETERS)[:, i] for i in range(N_PARAMETERS)]
    slopes = [(sum(rows(point + d)) - sum(rows(point - d))) / (2 * step) for d in directions]
    return np.array([*rows(point), *slopes], float)


def results(law, point, observed, use, mode):
    """As `exact_results`, and whether any of ofg's ops computed them."""
    with pm.Model() as model:
        dist = law.build(t := pm.Flat("t", shape=N_PARAMETERS))
        # Without a size, PyMC takes minutes over a deep nest.
        if use == "observed" or law.text.count("(") > 2 or "symbolic" in law.text:
            dist = sized(dist, observed().shape)
        if use == "observed":
            term = model.register_rv(dist, "y", observed=observed())
        else:
            (dist,) = model.replace_rvs_by_values([dist])
            term = pm.Potential("y", getattr(pm, use)(dist, pt.as_tensor(observed()), warn_rvs=False))
    (rows,) = model.logp([term], sum=False)
    is_ours = any(isinstance(part.owner_op, ofg.OpFromGraph) for part in ancestors([rows]))
    gradient = pytensor.grad(rewrite_pregrad(rows.sum()), model.value_vars, disconnected_inputs="ignore")
    function = model.compile_fn([rows.ravel(), *gradient], inputs=model.value_vars, mode=mode)
    return np.hstack(function({t.name: point})), is_ours


@mp.workdps(60)
def check(seed, mode=MODE):
    """Counts of what was compared. Raises if `enable()` raises, or spoils a number that stock has right."""
    draw = Draw(seed)
    law, use = draw.law(), draw.pick(["observed"] * 6 + ["logp", "logp", "logcdf", "logccdf"])
    values = draw.values(law)
    arguments = law, draw.point, draw.data(values), use, mode
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            stock, _ = results(*arguments)
        except NotImplementedError, RuntimeError, ValueError, TypeError, AttributeError:
            return Counter(refused_by_stock=1)
        with ofg.enable():
            ours, is_ours = results(*arguments)
        wanted = exact_results(law, draw.point, values, use)
        is_accurate = np.isfinite(stock) & np.isclose(stock, wanted, rtol=1e-9, atol=1e-9)
        is_right = np.isclose(ours, wanted, rtol=1e-8, atol=1e-8)
    # With only families that have log-space tails, every number must be right.
    is_known = not any(word in law.text for word in ("laplace", "symbolic", "handwritten", "moved"))
    is_owed = is_accurate | (is_known & np.isfinite(wanted).all())
    assert is_right[is_owed].all(), f"seed {seed}: {use} of {law.text} at {values}\n{np.c_[stock, ours, wanted]}"
    return Counter(
        models=1,
        through_ofg=int(is_ours),
        numbers=len(wanted),
        compared_through_ofg=int(is_ours * is_accurate.sum()),
        repaired=int((is_right & ~is_accurate & np.isfinite(wanted)).sum()),
    )


if __name__ == "__main__":
    pytensor.config.cxx, pytensor.config.on_opt_error, pytensor.config.traceback__limit = "", "raise", 0
    totals = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            totals += check(seed, *sys.argv[3:])
        except Exception as error:
            totals["failed"] += 1
            print(f"seed {seed} failed: {error!r}".replace("\\n", "\n"), flush=True)
    print(dict(totals))
    sys.exit(bool(totals["failed"]))
