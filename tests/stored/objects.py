"""One of each kind of object that users store, and how to take gradients with it.

As a program, this writes both to a file, with the `ofg` that it finds: `python - version_1.pickle.xz < objects.py`.
The rules are local functions, so that they are stored whole.
"""

import lzma
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph

import ofg
from ofg.distributions import CensoredMixture, membership

HOURS, POINT = [0.4, 1.0, 2.1, 5.0, 1.5], np.array([0.4, 0.8, 1.5])


def ruled_op():
    x, y = pt.dvectors("x", "y")
    return ofg.OpFromGraph([x, y], [x * y], pullback=lambda inputs, _, seeds: [3 * seeds[0], inputs[0] * seeds[0]])


def decorated_op():
    @ofg.op
    def snap(x, *, step=0.5):
        return pt.round(x / step) * step + ofg.logsumexp(x)

    snap.pullback(lambda inputs, outputs, cotangents: ofg.vjp(pt.sin(inputs[0]), inputs[0], cotangents[0]))
    snap(pt.dvector())
    return snap


def gradient_graph():
    x, row = pt.dvectors("x", "row")
    head, tail = ofg.split(ofg.softmax(x), [1, 2])
    batched = vectorize_graph(ruled_op()(row, x), {row: pt.stack([x, x * x])})
    terms = [
        ofg.set_subtensor(x[[0, 0]], tail) * ofg.log_softmax(x) * head.sum(),
        ofg.piecewise(x > 0.5, pt.log, lambda x: x**2, x),
        ofg.op(lambda x: pt.prod(x), inline=False)(x),
        decorated_op()(x),
        batched,
    ]
    return x, pytensor.grad(sum(pt.sin(term).sum() for term in terms), x)


def torch_function():
    import torch

    from ofg.backends.torch import to_torch

    function = to_torch(decorated_op())
    function(torch.ones(2, requires_grad=True)).sum().backward()
    return function


def censored_model():
    with pm.Model() as model:
        shape = pm.LogNormal("shape")
        components = [pm.Weibull.dist(shape, 4.0), pm.Gamma.dist(2 * shape, 1.0), pm.Gumbel.dist(shape, 1.0)]
        y = CensoredMixture(
            "y",
            pm.Dirichlet("w", [2, 2, 2]),
            components,
            censoring=pm.Data("status", np.array([0, -1, 0, 1, 2])),
            interval_end=[np.nan, np.nan, np.nan, np.nan, 2.5],
            observed=HOURS,
        )
        pm.Deterministic("source", membership(y))
    return model


def every_family():
    a, status = pt.dvector("a"), {"censoring": ["none", "left", "right", "interval"], "interval_end": [0, 0, 0, 4]}
    two = [pm.Normal, pm.LogNormal, pm.Weibull, pm.Gamma, pm.Logistic]
    continuous = [*(family.dist(a[0], a[1]) for family in two), pm.Exponential.dist(a[0]), pm.StudentT.dist(a[1])]
    continuous += [pm.TruncatedNormal.dist(a[0], lower=0), pm.DiracDelta.dist(np.inf)]
    counts = [pm.Poisson.dist(a[0]), pm.NegativeBinomial.dist(a[1], a[2])]
    mixtures = (CensoredMixture.dist([1 / len(parts)] * len(parts), parts, **status) for parts in (continuous, counts))
    return a, sum(pm.logp(mixture, [1, 2, 3, 2]).sum() for mixture in mixtures)


def at_the_point(x, outputs):
    return pytensor.function([x], outputs, mode=pytensor.Mode("py", None), on_unused_input="ignore")(POINT)


def of_graph(graph):
    x, value = graph
    return at_the_point(x, [value, pytensor.grad((value**2).sum(), x)])


def of_op(op, n_inputs=1):
    x = pt.dvector()
    value = op(*[x * (1 + i) for i in range(n_inputs)])
    return [*of_graph((x, value)), at_the_point(x, ofg.jvp(value, x, POINT))]


def of_torch_function(function):
    import torch

    return [torch.func.jacrev(function)(torch.tensor(POINT)).numpy()]


def of_model(model):
    (source,) = model.replace_rvs_by_values([model["source"]])
    function = model.compile_fn([model.dlogp(), source], inputs=model.value_vars, mode=pytensor.Mode("py", None))
    return function({"shape_log__": np.array(0.2), "w_simplex__": POINT[:2]})


GRADIENTS = {
    ruled_op: lambda op: of_op(op, n_inputs=2),
    decorated_op: of_op,
    gradient_graph: of_graph,
    torch_function: of_torch_function,
    censored_model: of_model,
    every_family: of_graph,
}


def pickled(stored):
    """With the folders of this machine blanked out of its source lines."""
    data = cloudpickle.dumps(stored)
    for folder in (sys.prefix, str(Path(ofg.__file__).parents[1])):
        data = data.replace(folder.encode(), b"_" * len(folder.encode()))
    return data


if __name__ == "__main__":
    pytensor.config.cxx, pytensor.config.traceback__limit = "", 0
    contents = {make.__name__: (pickled(made := make()), gradients(made)) for make, gradients in GRADIENTS.items()}
    with lzma.open(sys.argv[1], "wb") as file:
        cloudpickle.dump(contents, file)
