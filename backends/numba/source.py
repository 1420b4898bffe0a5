"""Jit a function from generated lines of Python. Nothing that a user named may be among them."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit


def compile_source(name: str, n_inputs: int, lines: Iterable[str], **names: Any) -> tuple[Callable[..., Any], str]:
    """A function of `a0, a1, ...` that may use `np` and these names, and a cache key for its source."""
    source = "\n    ".join([f"def {name}({', '.join(f'a{position}' for position in range(n_inputs))}):", *lines])
    function = compile_numba_function_src(source, name, {"np": np, **names})
    return numba_njit(function), sha256(source.encode()).hexdigest()
