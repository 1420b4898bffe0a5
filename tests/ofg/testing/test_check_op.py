import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal
from pytensor.gradient import undefined_grad
from pytensor.link.jax.dispatch import jax_funcify

import ofg
from ofg.testing import CHECKS, CheckFailed, UncheckedWarning, check_op
from ofg.testing.differences import ladders, slope
from tests.ofg.testing.correct_ops import CORRECT, check
from tests.ofg.testing.planted_faults import FAULTS, XY, Wave, X, reverse, ruled, wave
from tests.support import run_python

CONSISTENCY = [name for name in CHECKS if name not in ("finite_differences", "pattern")]
pytestmark = pytest.mark.filterwarnings("error::ofg.testing.UncheckedWarning")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_located(name):
    op, arrays, fields = FAULTS[name]
    with pytest.raises(CheckFailed) as caught:
        check_op(op, *arrays)
    for field, start in fields.items():
        assert str(getattr(caught.value, field)).startswith(str(start)), str(caught.value)


def test_the_op_that_the_faults_are_planted_in_is_sound():
    report = check_op(Wave(), *XY)
    assert {"reverse, by L_op", "forward, by R_op", "forward over reverse, by ofg.jvp"} <= set(report.checked)
    assert report.unavailable == report.unchecked == []


@pytest.mark.sampled(20)
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_stock_op_raises_no_alarm(name):
    assert any(entry.startswith("reverse over reverse") for entry in check(name, seed=0).checked)


def test_a_failure_says_everything_and_repeats_with_its_seed():
    def message(seed):
        with pytest.raises(AssertionError) as caught:
            check_op(reverse(lambda a, b, *_: (a, -b)), *XY, seed=seed)
        return str(caught.value)

    lines = message(7).splitlines()
    assert lines[0] == "The 'finite_differences' check failed: the derivative disagrees with finite differences"
    fields = ["mode", "route", "order", "input", "output", "element", "expected", "actual", "looks like", "seed"]
    assert [line.split(":")[0].strip() for line in lines[1:]] == fields
    assert lines[-1].split() == ["seed:", "7"]
    assert message(7) == message(7) != message(8).replace("8\n", "7\n")


def test_a_surrogate_gradient_can_be_checked_for_consistency_alone():
    straight_through = ruled(lambda x: pt.round(x), pullback=lambda i, o, g: g)
    with pytest.raises(CheckFailed, match="should not be there"):
        check_op(straight_through, X)
    assert check_op(straight_through, X, checks=CONSISTENCY).checked
    straight_through.pushforward(lambda inputs, tangents: 2 * tangents[0])
    with pytest.raises(CheckFailed, match="not transposes"):
        check_op(straight_through, X, checks=CONSISTENCY)


def test_order_limits_what_is_checked():
    second = ruled(lambda x: -pt.sin(x), pullback=lambda i, o, g: pt.cos(i[0]) * g[0])
    first = ruled(lambda x: pt.cos(x), pullback=lambda i, o, g: second(i[0]) * g[0])
    op = ruled(lambda x: pt.sin(x), pullback=lambda i, o, g: first(i[0]) * g[0])
    check_op(op, X[:2])
    with pytest.raises(CheckFailed) as caught:
        check_op(op, X[:2], order=3)
    assert caught.value.order == 3


def test_wrt_and_rtol_limit_what_is_checked():
    op = reverse(lambda a, b, *_: (a, b * (1 + 1e-5)))
    assert check_op(op, *XY, wrt=0).checked
    assert check_op(op, *XY, rtol=1e-4, checks="finite_differences").checked


def test_a_null_link_is_reported_and_fails_only_if_it_was_asked_for():
    op = ofg.op(lambda x, y: x * undefined_grad(y))
    with pytest.warns(UncheckedWarning, match="input 1 to output 0 is null"):
        assert check_op(op, *XY).checked
    with pytest.raises(CheckFailed, match="the derivative is null"):
        check_op(op, *XY, wrt=[0, 1])


def test_a_link_too_noisy_to_confirm_is_reported():
    with pytest.warns(UncheckedWarning, match="too noisy"):
        check_op(lambda x: 1e13 + pt.sin(x), X, order=1)


def test_a_point_outside_the_domain_is_named():
    with pytest.raises(CheckFailed, match="in the domain"):
        check_op(pt.log, [1.0, -1.0])


def test_the_caller_s_arrays_are_never_written_to():
    op, arrays, _ = FAULTS["writes to an input"]
    mine = [array.copy() for array in arrays]
    with pytest.raises(CheckFailed):
        check_op(op, *mine)
    assert_array_equal(mine, arrays)
    shared = pytensor.shared(arrays[1])
    with pytest.raises(CheckFailed):
        check_op(lambda x: op(x, shared), X)
    assert_array_equal(shared.get_value(), arrays[1])


def test_every_installed_backend_agrees_on_a_sound_op(ofg_backend):
    op = ofg.op(lambda x, y: (pt.tanh(x) * y).sum())
    assert check_op(op, *XY, order=1, backends=ofg_backend).checked


def test_a_wrong_lowering_is_caught():
    op = wave()
    jax_funcify.register(type(op))(lambda *_, **__: lambda x, y: x * y)
    with pytest.raises(CheckFailed) as caught:
        check_op(op, *XY, order=1, backends=["python", "jax"])
    assert (caught.value.check, caught.value.backend) == ("backend", "jax")


@pytest.mark.slow
def test_the_fixture_runs_a_test_on_each_backend(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(ofg_backend): print('ran', ofg_backend)")
    printed = run_python("import pytest; pytest.main(['-s', '-p', 'ofg.testing.fixtures'])", cwd=tmp_path)
    assert all(f"ran {name}" in printed for name in ("python", "numba", "jax"))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, X), {}, TypeError, "must be an op or a function"),
        ((pt.exp, "text"), {}, TypeError, "Input 0 must be a dense array"),
        ((pt.exp, X * 1j), {}, TypeError, "complex128"),
        ((lambda x: 1.0, X), {}, TypeError, "must return a PyTensor variable"),
        ((pt.argmax, X), {}, ValueError, "no floating-point output"),
        ((pt.exp, [1, 2]), {}, ValueError, r"needs floating-point inputs.*got \['int64'\]"),
        ((pt.exp, X), {"wrt": 1}, ValueError, r"which are at \[0\]"),
        ((pt.exp, X), {"order": 9}, ValueError, "from 1 to 4"),
        ((pt.exp, X), {"checks": ["speed"]}, ValueError, "no check 'speed'"),
        ((pt.exp, X), {"checks": []}, ValueError, "No check was chosen"),
        ((pt.exp, X), {"modes": "sideways"}, ValueError, "no mode 'sideways'"),
        ((pt.exp, X), {"modes": []}, ValueError, "No mode was chosen"),
        ((pt.exp, X), {"atol": np.nan}, ValueError, "atol must be a finite number"),
        ((pt.exp, X), {"constraints": "simplex"}, TypeError, "must map positions to names"),
        ((pt.exp, X), {"constraints": {1: "simplex"}}, ValueError, "dense floating-point input, not 1"),
        ((pt.exp, X), {"constraints": {0: "round"}}, ValueError, "no constraint 'round'"),
        ((pt.exp, X), {"constraints": {0: "simplex"}}, ValueError, "must sum to 1"),
        ((pt.exp, -np.eye(2)), {"constraints": {0: "positive_definite"}}, ValueError, "eigenvalues above 0"),
        ((pt.exp, X), {"backends": "abacus"}, ValueError, "no backend 'abacus'"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        check_op(*arguments, **options)


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1, 1e5])
def test_the_error_estimate_is_a_tight_bound(scale):
    for x in scale * np.random.default_rng(0).uniform(0.5, 2, 50):
        steps = ladders([x], eps := np.finfo(float).eps)
        sides = (np.hstack([np.sin(x + s * x), np.log(x + s * x)]) for s in (0 * steps[0], steps, -steps))
        found = slope(steps, *sides, eps)
        assert (abs(found.value - [x * np.cos(x), 1]) <= found.error).all()
        assert (found.error < 1e-7 * np.array([x, 1])).all()
