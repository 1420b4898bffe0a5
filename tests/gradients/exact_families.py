"""Each family in mpmath, and a seeded sweep of its rows against that. As a program: `exact_families N_POINTS`."""

import sys
from functools import cache

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt

from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.family import Status
from tests.support import compile_graph

# Each gives the density, P(X <= x) and P(X > x).


def normal(x, mu, sigma):
    return mp.npdf(x, mu, sigma), mp.ncdf((x - mu) / sigma), mp.ncdf((mu - x) / sigma)


def log_normal(x, mu, sigma):
    density, *tails = normal(mp.log(x), mu, sigma)
    return density / x, *tails


def weibull(x, shape, scale):
    hazard = (x / scale) ** shape
    return shape * hazard / x * mp.exp(-hazard), -mp.expm1(-hazard), mp.exp(-hazard)


def gamma(x, shape, scale):
    z = x / scale
    density = z ** (shape - 1) * mp.exp(-z) / mp.gamma(shape) / scale
    if z < shape + 20:
        lower = z**shape * mp.exp(-z) / mp.gamma(shape + 1) * mp.hyp1f1(1, shape + 1, z, maxterms=10**6)
        return density, lower, 1 - lower
    upper = mp.gammainc(shape, z, regularized=True)
    return density, 1 - upper, upper


def logistic(x, mu, scale):
    lower, upper = mp.sigmoid((x - mu) / scale), mp.sigmoid((mu - x) / scale)
    return lower * upper / scale, lower, upper


def beta_tails(a, b, x, rest):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, rest, x)[::-1]
    lower = x**a * rest**b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)
    return lower, 1 - lower


def student_t(x, nu, mu, sigma):
    z = (x - mu) / sigma
    tail = beta_tails(nu / 2, mp.mpf(0.5), nu / (nu + z * z), z * z / (nu + z * z))[0] / 2
    density = (1 + z * z / nu) ** (-(nu + 1) / 2) / (mp.sqrt(nu) * mp.beta(nu / 2, 0.5) * sigma)
    return (density, tail, 1 - tail) if z < 0 else (density, 1 - tail, tail)


def poisson(x, mu):
    return mp.exp(-mu) * mu**x / mp.factorial(x), *gamma(mu, x + 1, 1)[:0:-1]


def negative_binomial(x, n, logit):
    p, rest = mp.sigmoid(logit), mp.sigmoid(-logit)
    return mp.rf(n, x) / mp.factorial(x) * p**n * rest**x, *beta_tails(n, x + 1, p, rest)


def spread(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def shape_like(rng, low, high):
    """Often a whole number, at which a continued fraction ends early."""
    value = spread(rng, low, high)
    return float(np.ceil(value)) if rng.random() < 0.25 else value


def on_the_line(rng, farthest):
    mu, scale = rng.normal(), spread(rng, 0.01, 100)
    return mu + scale * rng.choice([-1, 0, 1], p=[0.47, 0.06, 0.47]) * spread(rng, 0.01, farthest), mu, scale


def around(rng, mean, deviation):
    """In the bulk, or up to a thousand times away from it."""
    return abs(mean + 2 * deviation * rng.normal()) if rng.random() < 0.5 else mean * spread(rng, 1e-3, 1e3)


def gamma_point(rng):
    shape, scale = shape_like(rng, 0.01, 2000), spread(rng, 0.01, 100)
    return around(rng, shape, shape**0.5) * scale, shape, scale


def student_point(rng):
    x, mu, sigma = on_the_line(rng, rng.choice([10, 1e8]))
    return x, shape_like(rng, 0.3, 500), mu, sigma


def count_point(rng, is_poisson):
    mu, n = spread(rng, 0.01, 300), shape_like(rng, 0.05, 1000)
    x = float(np.ceil(min(around(rng, mu, mu**0.5), 20_000))) - (rng.random() < 0.2)
    return (x, mu) if is_poisson else (x, n, float(np.log(n / mu)))


FAMILIES = {
    "normal": (families.NORMAL, normal, lambda rng: on_the_line(rng, 1e3)),
    "log_normal": (
        families.LOG_NORMAL,
        log_normal,
        lambda rng: (spread(rng, 1e-9, 1e9), rng.normal(), spread(rng, 0.1, 5)),
    ),
    "weibull": (
        families.WEIBULL,
        weibull,
        lambda rng: (spread(rng, 1e-4, 50), spread(rng, 0.1, 8), spread(rng, 0.3, 9)),
    ),
    "exponential": (
        families.EXPONENTIAL,
        lambda x, s: weibull(x, 1, s),
        lambda rng: (spread(rng, 1e-20, 1e5), spread(rng, 0.1, 9)),
    ),
    "gamma": (families.GAMMA, gamma, gamma_point),
    "logistic": (families.LOGISTIC, logistic, lambda rng: on_the_line(rng, 1e4)),
    "student_t": (families.STUDENT_T, student_t, student_point),
    "poisson": (families.POISSON, poisson, lambda rng: count_point(rng, True)),
    "negative_binomial": (families.NEGATIVE_BINOMIAL, negative_binomial, lambda rng: count_point(rng, False)),
}


def log_probability(name, status, x, end, *parameters):
    family, exact, _ = FAMILIES[name]
    density, lower, upper = exact(mp.mpf(x), *parameters)
    if status is Status.INTERVAL:
        _, lower_end, upper_end = exact(mp.mpf(end), *parameters)
        return mp.log(lower_end - lower if lower < 0.5 else upper - upper_end)
    return mp.log(
        {Status.NONE: density, Status.LEFT: lower, Status.RIGHT: upper + density * family.is_discrete}[status]
    )


@cache
def compiled(name, statuses, n_parameters, order):
    """For each status: its value, its gradient and, at second order, its Hessian's upper triangle."""
    x, end, *parameters = pt.dvectors(2 + n_parameters)
    outputs = []
    for status in statuses:
        value = FAMILIES[name][0].log_probability(status, x, end, *parameters)
        slopes = pytensor.grad(value.sum(), parameters)
        outputs += [value, *slopes]
        for i, slope in enumerate(slopes * (order - 1)):
            outputs += pytensor.grad(slope.sum(), parameters[i:])
    return compile_graph([x, end, *parameters], outputs, "NUMBA")


@mp.workdps(90)
def worst_error(name, n_points, statuses=tuple(Status), order=1, seed=0):
    """The largest error and where it was. Errors are relative to the result, or to 1 / parameter for a small slope."""
    rng, (family, _, draw) = np.random.default_rng(seed), FAMILIES[name]
    points = []
    for x, *parameters in (draw(rng) for _ in range(n_points)):
        width = np.ceil(spread(rng, 0.3, 30)) if family.is_discrete else (abs(x) or 1) * spread(rng, 1e-12, 10)
        points.append((x, x + width, *parameters))
    n = len(points[0]) - 2
    directions = [(), *((i,) for i in range(n)), *[(i, j) for i in range(n) for j in range(i, n)] * (order - 1)]
    results = np.array(compiled(name, statuses, n, order)(*np.array(points).T.copy())).reshape(
        len(statuses), len(directions), -1
    )

    def errors():
        for status, by_direction in zip(statuses, results, strict=True):
            for (x, end, *parameters), row in zip(points, by_direction.T, strict=True):
                exact = cache(lambda *moved, given=(name, status, x, end): log_probability(*given, *moved))
                for direction, got in zip(directions, row, strict=True):
                    counts = [direction.count(i) for i in range(n)]
                    wanted = mp.diff(exact, list(map(mp.mpf, parameters)), counts, h=mp.mpf(10) ** -20)
                    floor = np.prod([1 / max(abs(parameters[i]), 1) for i in direction])
                    error = float(abs(got - wanted) / max(abs(wanted), floor)) if np.isfinite(got) else np.inf
                    yield error, status.name, direction, (x, end, *parameters)

    return max(errors())


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        print(name, *worst_error(name, int(sys.argv[1])), flush=True)
        print(
            "  second order",
            *worst_error(name, int(sys.argv[1]) // 4, (Status.NONE, Status.LEFT, Status.RIGHT), 2),
            flush=True,
        )
