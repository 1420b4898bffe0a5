"""What `to_torch` returns: a function of tensors that traces its PyTensor graph once for each signature."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import is_
from types import NoneType
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import pytensor
import torch
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.type import DenseTensorType, TensorType
from torch import Tensor

from ofg.autodiff import revisions
from ofg.backends.torch.autograd.exporting import export
from ofg.backends.torch.autograd.nodes import Call, call_for, run, run_plain
from ofg.backends.torch.autograd.programs import Program
from ofg.backends.torch.runtime.devices import dtype_on
from ofg.backends.torch.runtime.private import is_plain
from ofg.composite.trace_cache import Traces
from ofg.graph.advice import advising
from ofg.graph.python_values import guard
from ofg.graph.trees import Tree, flatten
from ofg.pickling import HoldsFunctions, require_own_bytecode

_DTYPES = {
    getattr(torch, name): name
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
_MAX_RECENT = 64
_functions: WeakValueDictionary[str, TorchFunction] = WeakValueDictionary()


class TorchFunction(HoldsFunctions):
    """Tensors and Python floats are the graph's inputs. Integers, None and keyword arguments are static."""

    def __init__(self, function: Callable[..., Any], kernels: bool = True) -> None:
        if not callable(function):
            raise TypeError(f"to_torch takes an op or a function, not {type(function).__name__}.")
        self._function, self._kernels, self._token = function, kernels, uuid4().hex
        self._name = getattr(function, "__name__", None) or str(function)
        self._traces = Traces[tuple[Program, Tree]]()
        self._recent: dict[Hashable, tuple[Call, Tree]] = {}
        _functions[self._token] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (result := self._again(args, kwargs)) is not None:
            return result
        leaves, structure = _flattened(args)
        args, tensors = tuple(leaves), [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors:
            raise TypeError(f"{self._name} needs at least one Torch tensor among its positional arguments.")
        numbers = tuple(position for position, arg in enumerate(args) if isinstance(arg, float))
        if numbers:
            floats = [x.dtype for x in tensors if x.is_floating_point()]
            dtype = reduce(torch.promote_types, floats) if floats else dtype_on(tensors[0].device, torch.float64)
            args = tuple(tensors[0].new_ones((), dtype=dtype) * x if isinstance(x, float) else x for x in args)
        return _call(self._token, revisions.latest(), _nested(args, structure), numbers, kwargs)

    @torch.compiler.disable
    def _again(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A shortcut for ordinary tensors like those of a recent call. None if it does not apply."""
        if (key := _signature(args, kwargs)) is None or (known := self._recent.get(key)) is None:
            return None
        results = run_plain(known[0], args)
        return known[1].build(results) if known[1].kind or known[1].dims else results[0]

    @torch.compiler.disable
    def call(self, args: Sequence[Any], numbers: Sequence[int], kwargs: dict[str, Any]) -> Any:
        signature = _signature(args, kwargs) if not numbers else None
        kwargs = {name: self._static(value) for name, value in kwargs.items()}
        # 1, 1.0 and True compare equal, yet each may trace differently.
        key: list[Hashable] = [pytensor.config.floatX, *[(name, value, repr(value)) for name, value in kwargs.items()]]
        (args, structure), tensors, dtypes = _flattened(args), list[Tensor](), set()
        key += [tuple(numbers), structure]
        for position, x in enumerate(args):
            if isinstance(x, Tensor):
                dtypes.add(x.dtype)
                # PyTensor has no bfloat16, which a layer gives under autocast.
                args[position] = x = _recast(x, torch.bfloat16, torch.float32)
                tensors.append(x)
                key.append((x.dtype, *[bool(n == 1) for n in x.shape]))
            else:
                args[position] = x = self._static(x)
                key.append((x, repr(x)))
        trace = self._traces.get(tuple(key))
        program, tree = trace or self._traces.add(tuple(key), self._trace(args, structure, numbers, kwargs))
        tensors = self._on_one_device(tensors)
        if torch.compiler.is_exporting():
            results = export(program, tensors)
        else:
            results = run(call := call_for(program, tensors), tensors)
            if signature and torch.bfloat16 not in dtypes and all(map(is_, tensors, args, strict=True)):
                self._recent = self._recent if len(self._recent) < _MAX_RECENT else {}
                self._recent[signature] = call, tree
        if torch.bfloat16 in dtypes and sum(dtype.is_floating_point for dtype in dtypes) == 1:
            results = tuple(_recast(x, torch.float32, torch.bfloat16) for x in results)
        return tree.build(results)

    def _static(self, value: Any) -> Hashable:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return int(value) if isinstance(value, torch.SymInt) else float(value)
        if isinstance(value, list | tuple):
            return tuple(map(self._static, value))
        if isinstance(value, Tensor | Variable) or not isinstance(value, Hashable):
            raise TypeError(
                f"{self._name} got a {type(value).__name__} as a static argument, which must be a hashable Python "
                "value. Pass data as Torch tensors, in positional arguments."
            )
        return value

    def _on_one_device(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) == 1 or len({x.device for x in tensors}) == 1:
            return tensors
        devices = {x.device for x in tensors if x.ndim or not x.is_cpu}  # as in Torch, a CPU scalar goes anywhere
        if len(devices) > 1:
            raise ValueError(f"The arguments of {self._name} are on several devices: {sorted(map(str, devices))}.")
        return [x.to(next(iter(devices))) for x in tensors]

    def _variable(self, tensor: Tensor) -> Variable:
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TypeError(
                f"{self._name} takes dense tensors of bfloat16, {', '.join(_DTYPES.values())}, "
                f"not a {tensor.layout} one of {tensor.dtype}."
            )
        # As in Torch, an axis of length 1 broadcasts.
        return TensorType(_DTYPES[tensor.dtype], [1 if length == 1 else None for length in tensor.shape])()

    def _trace(
        self, args: Sequence[Any], structure: Tree | None, numbers: Sequence[int], kwargs: dict[str, Any]
    ) -> tuple[Program, Tree]:
        inputs = {position: self._variable(arg) for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        for position in numbers:
            refusal = f"Argument {position} of {self._name} is a float, and so an input that Python cannot compare"
            inputs[position] = guard(inputs[position], f"{refusal}. Use pt.eq, or pass it by keyword.")
        advice = (
            f"to_torch called {self._name} with PyTensor variables. Write it with pytensor.tensor, "
            "and pass each Torch tensor that it uses, parameters included, as an argument."
        )
        with advising((TypeError, AttributeError), advice):
            result = self._function(*_nested([inputs.get(i, arg) for i, arg in enumerate(args)], structure), **kwargs)
        outputs, tree = flatten(result)
        types: list[Any] = [getattr(output, "type", None) for output in outputs]
        if not outputs or not all(isinstance(t, DenseTensorType) and t.dtype in _DTYPES.values() for t in types):
            raise TypeError(f"{self._name} must return a real PyTensor tensor, or containers of them, got {result!r}.")
        for root in graph_inputs(outputs):
            if not isinstance(root, Constant) and root not in inputs.values():
                raise ValueError(f"{self._name} depends on {root}, which is not among its arguments. Make it one.")
        return Program(list(inputs.values()), outputs, self._kernels), tree

    def __getstate__(self) -> tuple[Any, ...]:
        return self._function, self._kernels

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        require_own_bytecode(state[:1])
        TorchFunction.__init__(self, *state)

    def __repr__(self) -> str:
        return f"<to_torch {self._name}>"


def _signature(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """All that decides what a call runs, if it has only ordinary tensors and plain keyword arguments."""
    if not is_plain(args) or any(type(value) not in (int, bool, str, NoneType) for value in kwargs.values()):
        return None
    tensors = [(x.dtype, x.shape, x.device, x.requires_grad) for x in args]
    return revisions.latest(), pytensor.config.floatX, torch.is_grad_enabled(), repr(kwargs), *tensors


def _flattened(args: Sequence[Any]) -> tuple[list[Any], Tree | None]:
    """Flat arguments get no tree, which would be much of a small call's time."""
    is_flat = not any(isinstance(arg, (list, tuple, dict)) for arg in args)
    return (list(args), None) if is_flat else flatten(tuple(args), _is_setting)


def _nested(leaves: Sequence[Any], structure: Tree | None) -> Any:
    return leaves if structure is None else structure.build(leaves)


def _is_setting(value: Any) -> bool:
    """Whether it is a list or a tuple with no tensor in it, such as a shape."""
    return isinstance(value, list | tuple) and not any(isinstance(leaf, Tensor) for leaf in flatten(value)[0])


def _recast(x: Tensor, old: torch.dtype, new: torch.dtype) -> Tensor:
    return x.to(new) if x.dtype == old else x


# Dynamo can trace neither PyTensor nor a custom `jvp`. It records this call whole, and the next stage of the
# compiler traces what it does to tensors. Only plain values can be arguments, hence the token. The revision makes it
# compile again when an op has been given a new rule.
@torch.compiler.allow_in_graph
def _call(token: str, revision: int, args: Sequence[Any], numbers: Sequence[int], kwargs: dict[str, Any]) -> Any:
    return _functions[token].call(args, numbers, kwargs)
