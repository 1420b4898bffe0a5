import copy
import pickle
from collections import namedtuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.gradient import NullTypeGradError, disconnected_grad, undefined_grad
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ofg
from ofg.backends.torch import to_torch
from tests.backends.torch.graphs import GRAPHS, arrays, build, scan
from tests.backends.torch.support import Counter
from tests.gradients.test_every_op import OPS, VARIANTS
from tests.support import PLAIN, compile_graph, run_python


def leaf(values, **options):
    tensor = torch.tensor(np.array(values), **options)
    return tensor.requires_grad_(tensor.is_floating_point())


@ofg.op
def formula(x, w):
    return pt.tanh(x * w).cumsum() * pt.exp(x[::-1])


def formula_in_torch(x, w):
    return torch.tanh(x * w).cumsum(0) * torch.exp(x.flip(0))


@ofg.op
def straight_through(x):
    return pt.round(x) ** 2


@straight_through.pullback
def _(inputs, outputs, cotangents):
    return cotangents[0] * inputs[0] ** 3


X, W = [0.3, -1.2, 2.4], [1.5, 0.2, -0.7]
EVERY_OP = OPS | {name: VARIANTS[name] for name in ("inc, repeated", "inc, ignoring duplicates", "logaddexp at a tie")}
EVERY_OP["prod"] = (lambda x: x.prod(1), [X, W])


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", EVERY_OP)
def test_derivatives_match_finite_differences_to_second_order(name):
    function, *values = EVERY_OP[name]
    converted, inputs = to_torch(function, kernels=name == "piecewise"), tuple(map(leaf, values))

    def call(*args):
        result = converted(*args)
        return tuple(result) if isinstance(result, list) else result

    assert gradcheck(call, inputs, check_forward_ad=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True)


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda x, w: f(x, w).sum(), (0, 1)),
    "jvp": lambda f: lambda x, w: torch.func.jvp(f, (x, w), (w, x)),
    "vmap": lambda f: lambda x, w: torch.vmap(f, (1, None))(torch.outer(x, w), w),
    "vmap of grad": lambda f: lambda x, w: torch.vmap(torch.func.grad(lambda v: f(v, w).sum()))(torch.outer(x, w)),
    "grad of vmap": lambda f: torch.func.grad(lambda x, w: torch.vmap(f, (None, 0))(x, torch.outer(x, w)).sum()),
    "hessian": lambda f: torch.func.hessian(f),
    "forward over forward": lambda f: torch.func.jacfwd(torch.func.jacfwd(f), 1),
    "reverse over forward": lambda f: torch.func.jacrev(torch.func.jacfwd(f), 1),
    "third order": lambda f: torch.func.jacrev(torch.func.jacrev(torch.func.jacrev(f))),
    "vectorized jacobian": lambda f: lambda *args: torch.autograd.functional.jacobian(f, args, vectorize=True),
}
ours = to_torch(formula)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_those_of_the_formula_in_torch(name):
    x, w = leaf(X).detach(), leaf(W).detach()
    assert_close(TRANSFORMS[name](ours)(x, w), TRANSFORMS[name](formula_in_torch)(x, w), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "vmap of grad"])
def test_transforms_compile_whole(name):
    x, w = leaf(X).detach(), leaf(W).detach()
    compiled = torch.compile(TRANSFORMS[name](to_torch(formula)), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, w), TRANSFORMS[name](formula_in_torch)(x, w))


MAPPED = ["set with repeats", "scalar index", "parameter check", "incomplete gamma", "branch", "scan with taps"]


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_gives_each_member_its_own_gradient(name):
    inputs, outputs = build(GRAPHS[name])
    members = [[arrays(5, seed)[key] for key in inputs] for seed in range(3)]
    if "a" in inputs:
        members[1][list(inputs).index("a")] = np.array(0.4)
    reference, function = compile_graph(inputs.values(), outputs[1], PLAIN), to_torch(GRAPHS[name])
    batches = [torch.tensor(np.stack(column)) for column in zip(*members, strict=True)]
    got = torch.vmap(torch.func.grad(lambda *args: function(*args).sin().sum()))(*batches)
    np.testing.assert_allclose(got, [reference(*member) for member in members], rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["constant indices", "parameter check", "scan"])
def test_forward_and_backward_compile_whole_and_at_most_twice(name):
    function, counter = to_torch(GRAPHS[name]), Counter("aot_eager")
    compiled = torch.compile(lambda *args: function(*args).sin().sum(), fullgraph=True, backend=counter)
    inputs, outputs = build(GRAPHS[name])
    reference = compile_graph(inputs.values(), outputs[1:], PLAIN)
    for n in range(5, 15):
        values = [arrays(n)[key] for key in inputs]
        tensors = list(map(leaf, values))
        for got, expected in zip(torch.autograd.grad(compiled(*tensors), tensors), reference(*values), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)
    assert 1 <= counter.n_graphs <= 2


def test_a_compiled_caller_tells_functions_and_static_arguments_apart():
    compiled = torch.compile(lambda f, x, axis: f(x, axis=axis), fullgraph=True, backend="aot_eager")
    x = leaf([X, W])
    for function, expected in ((ofg.softmax, torch.softmax), (ofg.logsumexp, torch.logsumexp)):
        converted = to_torch(function)
        for axis in (0, 1):
            assert_close(compiled(converted, x, axis), expected(x, axis))


def test_a_custom_rule_is_the_derivative_in_both_modes_and_at_second_order():
    x, function = leaf(X), to_torch(straight_through)
    (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    assert_close(first, x**3)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 3 * x**2)
    assert_close(torch.func.jvp(function, (x,), (x,))[1], x**4)
    torch.compile(function, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert_close(x.grad, x**3)


def test_a_plain_backward_pass_carries_tangents():
    x, w = leaf(X), leaf(W).detach()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, w)
        got, expected = (
            forward_ad.unpack_dual(torch.autograd.grad(f(dual, w).sum(), dual)[0]).tangent
            for f in (ours, formula_in_torch)
        )
    assert_close(got, expected)


def test_a_disconnected_input_gets_no_gradient_and_an_unused_output_adds_no_nan():
    x, w = leaf([0.0, 1.0]), leaf([2.0, 3.0])
    used, _ = to_torch(lambda x, w: (x * disconnected_grad(w), pt.sqrt(x) * w))(x, w)
    used.sum().backward()
    assert x.grad.tolist() == [2.0, 3.0]
    assert w.grad is None


half_null = to_torch(lambda x, w: (x * undefined_grad(w), w**2))


def test_a_null_gradient_raises_only_when_it_is_asked_for():
    x, w = leaf(X), leaf(W)
    assert_close(torch.autograd.grad(half_null(x, w)[0].sum(), x)[0], w)
    assert_close(torch.autograd.grad(half_null(x, w)[1].sum(), w)[0], 2 * w)
    assert_close(torch.func.grad(lambda x: half_null(x, w)[0].sum())(x), w)
    assert_close(torch.func.jvp(lambda x: half_null(x, w)[0], (x,), (x,))[1], x * w)
    requests = [
        lambda: half_null(x, w)[0].sum().backward(),
        lambda: torch.func.jacrev(lambda w: half_null(x, w)[0])(w),
        lambda: torch.func.jvp(half_null, (x, w), (x, w)),
    ]
    for request in requests:
        with pytest.raises(NullTypeGradError, match="UndefinedGrad"):
            request()


def test_a_compiled_null_gradient_raises_only_in_a_backward_pass_that_reaches_it():
    x, w = leaf(X), leaf(W)
    compiled = torch.compile(half_null, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x, w)[1].sum(), w)[0], 2 * w)
    product = compiled(x, w)[0]
    with pytest.raises(NullTypeGradError, match="UndefinedGrad"):
        product.sum().backward()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_without_kernels_the_backward_pass_repeats_no_forward_work():
    x, w = leaf(X), leaf(W)
    with Recorder() as recorder:
        to_torch(formula, kernels=False)(x, w).sum().backward()
    assert recorder.names.count("tanh") == recorder.names.count("exp") == 1


def test_results_are_the_callers_to_write_to():
    x = leaf([X, W])
    results = to_torch(lambda x: (x, x.T, (x + 1).T, x[0], pt.zeros_like(x)))(x)
    for result in results:
        result.mul_(2)
    sum(result.sum() for result in results).backward()
    assert x.tolist() == [X, W]
    assert x.grad.tolist() == [[8.0] * 3, [6.0] * 3]


def test_arguments_follow_torch():
    Pair = namedtuple("Pair", "scaled top")
    function = to_torch(lambda x, y, scale, n, *, axis: Pair((x + y)[:n] * scale, x.argmax(axis)))
    x, y = leaf([X, W], dtype=torch.float32), leaf([W], dtype=torch.float32)
    for scale in (0.1, 0.2):
        result = function(x, y, scale, 2, axis=1)
        assert_close(result.scaled, (x + y) * scale)
    assert len(function._traces) == 1
    assert result.top.tolist() == [2, 0]
    assert_close(torch.autograd.grad(result.scaled.sum(), y)[0], torch.full((1, 3), 0.4))


@pytest.mark.parametrize("wrap", [lambda f: f, ofg.op], ids=["function", "op"])
def test_a_float_cannot_be_compared_in_python(wrap):
    function = to_torch(wrap(lambda x, power: x if power == 1 else x**power))
    with pytest.raises(TypeError, match=r"Argument 1 of .* is a float"):
        function(leaf(X), 1.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_rule_reaches_a_function_that_has_been_called(compiled):
    double = ofg.op(lambda x: 2 * x)
    function = to_torch(lambda x: double(x).sum())
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    for before, after in [(2, 7), (7, 11), (11, 2)]:
        x = leaf(X)
        assert torch.autograd.grad(function(x), x)[0].tolist() == [before] * 3
        double.pullback(lambda inputs, outputs, cotangents, slope=after: slope * cotangents[0])


def test_an_op_with_fixed_types_converts_too():
    x = pt.dvector()
    function = to_torch(ofg.OpFromGraph([x], [x**2], pullback=lambda inputs, outputs, terms: [5 * terms[0]]))
    for values in (X, X[:1]):
        assert torch.func.grad(lambda x: function(x).sum())(leaf(values)).tolist() == [5.0] * len(values)


def test_constants_follow_the_device_and_nothing_passes_through_numpy():
    function = to_torch(lambda x: scan(lambda u, h: h * u, x[[2, 0]] * np.array([1.0, 2.0]), pt.ones(())))
    x = leaf(X, device="meta")
    (gradient,) = torch.autograd.grad(function(x).sum(), x)
    assert (gradient.device.type, gradient.shape) == ("meta", (3,))
    with pytest.raises(ValueError, match="several devices"):
        ours(x, leaf(W))


def test_inference_mode_and_autocast_change_no_result():
    function, x = to_torch(lambda x: x @ x.T * np.float32([1, 2])), leaf([X, W], dtype=torch.float32)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = function(x)
    assert_close(result, x @ x.T * torch.tensor([1, 2]))
    assert function(x).requires_grad


def test_a_layer_under_autocast_feeds_it_bfloat16():
    layer, x = torch.nn.Linear(3, 3), leaf(X, dtype=torch.float32)
    with torch.autocast("cpu"):
        hidden = layer(x)
        mixed, narrow = ours(hidden, x), ours(hidden, hidden)
    wide = hidden.float()
    expected = formula_in_torch(wide, x)
    assert_close((mixed, narrow), (expected, formula_in_torch(wide, wide).bfloat16()))
    assert_close(*(torch.autograd.grad(y.sum(), hidden, retain_graph=True) for y in (mixed, expected)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: to_torch(3), TypeError, "op or a function"),
        (lambda x: ours(x, np.ones(3)), TypeError, "ndarray"),
        (lambda x: ours(1.0, 2.0), TypeError, "at least one Torch tensor"),
        (lambda x: ours(x, x.cfloat()), TypeError, "complex64"),
        (lambda x: formula(x, x), TypeError, r"Convert the op first, with .*to_torch\(formula\)"),
        (lambda x: to_torch(lambda v: v * x)(x), TypeError, "pass each Torch tensor that it uses"),
        (lambda x: ours(x, x[:2]), ValueError, "different lengths, . and ."),
        (lambda x: to_torch(ofg.softmax)(x, axis=x), TypeError, "static argument"),
        (lambda x: to_torch(lambda v: 3.0)(x), TypeError, "must return"),
        (lambda x: to_torch(lambda v: v * pytensor.shared(2.0, "rate"))(x), ValueError, "rate"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(leaf(X))


def test_it_can_be_copied_and_pickled_with_its_rules():
    function = to_torch(lambda x: straight_through(x))
    for twin in (copy.deepcopy(function), pickle.loads(pickle.dumps(function))):
        assert_close(torch.func.grad(lambda x, f=twin: f(x).sum())(leaf(X)), leaf(X) ** 3)


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path):
    run_python(f"from tests.backends.torch.distributed import main; main({str(tmp_path)!r})")
    alone, *ranks = (torch.load(tmp_path / f"{name}.pt") for name in ("alone", 0, 1))
    assert all(gradient.abs().sum() > 0 for gradient in alone[0])
    assert not torch.equal(alone[0][0], alone[-1][0])
    for gradients in ranks:
        assert_close(gradients, alone, rtol=1e-12, atol=1e-14)


def test_ordinary_tensors_take_the_cheaper_autograd_node():
    square, point = to_torch(lambda x: x * x), torch.tensor([3.0], requires_grad=True)
    result = square(point)
    assert type(result.grad_fn).__name__ == "_PlainNodeBackward"
    assert torch.autograd.grad(result, point)[0] == torch.func.grad(lambda x: square(x).sum())(point) == 6


@pytest.mark.parametrize("first", [torch.zeros(1, 3), torch.zeros(4, 3, dtype=torch.int64)], ids=["shape", "dtype"])
def test_a_first_state_of_another_type_gets_advice_that_works(first):
    @ofg.op
    def totals(rows, first):
        return pytensor.scan(lambda row, total: row + total, [rows], [first], return_updates=False)

    rows = torch.ones(2, 4, 3, dtype=torch.float64)
    with pytest.raises((TypeError, ValueError)) as raised:
        to_torch(totals)(rows, first)
    (advice,) = raised.value.__notes__
    assert "first + pt.zeros_like(rows[0])" in advice
    mended = to_torch(lambda rows, first: totals(rows, first + pt.zeros_like(rows[0])), kernels=False)
    assert torch.equal(mended(rows, first), rows.cumsum(0))
