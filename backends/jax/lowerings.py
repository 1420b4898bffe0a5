"""The ops in our graphs that PyTensor cannot lower to JAX. The series of the log-space tails are ScalarLoops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan

from ofg.autodiff.checkpoints import After


@jax_funcify.register(After)
def _lower_after(op: After, **kwargs: Any) -> Callable[..., Any]:
    return lambda *inputs: jax.lax.optimization_barrier(inputs)[0]


_scan_as_stock_does = jax_funcify.dispatch(Scan)


@jax_funcify.register(Scan)
def _lower_scan(op: Scan, **kwargs: Any) -> Callable[..., Any]:
    """A batch of scans needs several results as a tuple, and a scan's derivative has several."""
    scan = _scan_as_stock_does(op, **kwargs)
    return lambda *inputs: tuple(results) if isinstance(results := scan(*inputs), list) else results


@jax_funcify.register(ScalarLoop)
def _lower_loop(op: ScalarLoop, **kwargs: Any) -> Callable[..., Any]:
    step, n_carried = jax_funcify(op.fgraph), len(op.outputs) - op.is_while
    dtypes = [output.type.dtype for output in op.outputs]

    def loop(n_steps: Any, *operands: Any) -> Any:
        def is_running(state: Any) -> Any:
            count, values = state
            return (count < n_steps) & ~values[-1] if op.is_while else count < n_steps

        def typed(values: Any) -> Any:
            return tuple(jnp.asarray(value, dtype) for value, dtype in zip(values, dtypes, strict=False))

        def advance(state: Any) -> Any:
            count, values = state
            return count + 1, typed(step(*values[:n_carried], *operands[n_carried:]))

        _, results = jax.lax.while_loop(is_running, advance, (0, typed([*operands[:n_carried], False])))
        return results if len(results) > 1 else results[0]

    return jnp.vectorize(loop)
