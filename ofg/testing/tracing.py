"""Call the function under test on variables, to make a subject of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.composite.decorator import TracedOp
from ofg.graph.python_values import guard
from ofg.graph.rebuilding import dtype_of, is_sparse
from ofg.graph.trees import flatten
from ofg.testing.constraints import Constraint
from ofg.testing.sparse import Pack, Pattern, Unpack
from ofg.testing.subject import Subject, blaming
from ofg.testing.tape import Tape


def as_arguments(given: Sequence[Any]) -> list[np.ndarray | Pattern]:
    """Copies of the caller's arrays."""
    arguments = [Pattern(array) if scipy.sparse.issparse(array) else np.array(array) for array in given]
    for position, array in enumerate(map(entries_of, arguments)):
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"Input {position} must be a dense array or a SciPy sparse matrix, of real numbers or bools, "
                f"not a {type(given[position]).__name__} of dtype {array.dtype}."
            )
    return arguments


def entries_of(argument: np.ndarray | Pattern) -> np.ndarray:
    return argument.matrix.data if isinstance(argument, Pattern) else argument


@dataclass(frozen=True)
class Call:
    """The function, and what it is to be checked on."""

    function: Callable[..., Any]
    arguments: list[np.ndarray | Pattern]
    constraints: list[Constraint]
    wrt: list[int]

    def subject(self) -> Subject:
        subject = self._trace(list(map(entries_of, self.arguments)))
        if subject.float_dtypes - {"float64"}:
            wide = self.retraced("float64")
            subject.wide = wide if wide is not None and wide.float_dtypes == {"float64"} else None
        return subject

    def unconstrained(self) -> Subject:
        """Whose function gets the arrays themselves."""
        return replace(self, constraints=[Constraint()] * len(self.arguments)).subject()

    def retraced(self, dtype: str) -> Subject | None:
        """With all the float inputs of another dtype, if the function takes that."""
        with np.errstate(all="ignore"):
            arrays = [a.astype(dtype) if a.dtype.kind == "f" else a for a in map(entries_of, self.arguments)]
        try:
            return self._trace(arrays)
        except TypeError, ValueError, NotImplementedError, AssertionError:
            return None

    def _apply(self, inputs: list[Variable]) -> Any:
        operands = [
            Pack(argument)(variable) if isinstance(argument, Pattern) else constraint.project(variable)
            for variable, argument, constraint in zip(inputs, self.arguments, self.constraints, strict=True)
        ]
        return self.function(*operands)

    def _trace(self, arrays: list[np.ndarray]) -> Subject:
        # Unknown lengths make the op work out its shapes at run time. Some ops insist on known ones.
        try:
            inputs = [_input(array, tuple(1 if n == 1 else None for n in array.shape)) for array in arrays]
            result = self._apply(inputs)
        except TypeError, ValueError:
            inputs = [_input(array, array.shape) for array in arrays]
            result = self._apply(inputs)
        results, tape = flatten(result)[0], Tape()
        if not results or not all(isinstance(output, Variable) for output in results):
            raise TypeError(f"The function must return a PyTensor variable or containers of them, not {result!r}.")
        if any(str(dtype_of(output)).startswith("complex") for output in results):
            raise TypeError("Complex outputs cannot be checked. Return their real and imaginary parts.")

        def as_dense(output: Variable) -> Any:
            if is_sparse(output):
                with blaming("value", "computing the outputs"):
                    (matrices,) = tape.program(inputs, [output]).batch([array[..., None] for array in arrays])
                return Unpack(Pattern(matrices[0]))(output)
            # The position of an output that is not a tensor, such as a generator, is kept by a constant.
            return output if isinstance(output.type, DenseTensorType) else pt.constant(0)

        outputs = list(map(as_dense, results))
        node = results[0].owner if isinstance(self.function, Op | TracedOp) else None
        is_bare = node is not None and list(node.inputs) == inputs and list(node.outputs) == results
        return Subject(
            inputs,
            outputs,
            arrays,
            input_names=list(map(str, range(len(inputs)))),
            output_names=list(map(str, range(len(outputs)))),
            wrt=self.wrt,
            of=[j for j, output in enumerate(outputs) if dtype_of(output) in float_dtypes],
            constraints=self.constraints,
            tape=tape,
            node=node if is_bare and not any(map(is_sparse, results)) else None,
            places={i: argument.place_of for i, argument in enumerate(self.arguments) if isinstance(argument, Pattern)},
        )


def _input(array: np.ndarray, shape: tuple[int | None, ...]) -> Variable:
    variable = pt.tensor(dtype=array.dtype, shape=shape)
    # Were `n == 2` simply false, another branch would be checked than the one that the caller means.
    refusal = "check_op makes each argument a variable, which Python cannot compare. Give a setting with a lambda."
    return variable if array.ndim or array.dtype.kind == "f" else guard(variable, refusal)
