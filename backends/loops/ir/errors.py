"""What a kernel raises: each check refers to a site, which knows the op and the source line that it stands for."""

from dataclasses import dataclass
from typing import NamedTuple

from numpy.linalg import LinAlgError

# A kernel's return value is 0, or one of these, or above 0 if a function that is called lane by lane has raised.
MISMATCH = -99  # the arguments are not what this variant of the kernel assumes
FIRST_SITE = -100  # and downward
RAISED = -(2**30)  # Python has raised, in a function that the kernel called back


class Error(NamedTuple):
    """The message may show the two numbers that were compared."""

    kind: type[Exception]
    message: str

    @classmethod
    def verbatim(cls, kind: type[Exception], message: str) -> Error:
        return cls(kind, message.replace("{", "{{").replace("}", "}}"))


LENGTHS = Error(
    ValueError,
    "Operands have different lengths, {0} and {1}, where their shapes must match. Runtime broadcasting not allowed: "
    "an axis broadcasts only if its static length is 1.",
)
WRITTEN = Error(
    ValueError, "A value of length {0} does not have the shape of the part, of length {1}, that it goes to."
)
STATIC = Error(ValueError, "An axis has length {0}, but its type says {1}.")
SHAPE = Error(AssertionError, "SpecifyShape: an axis has length {0}, not the length {1} that was specified.")
RESHAPE = Error(ValueError, "An array of {0} elements cannot be reshaped to a shape of {1}.")
RANK = Error(ValueError, "A shape has {0} lengths, for {1} axes.")
UNKNOWN_LENGTHS = Error(ValueError, "A new shape may leave one length open, not {0}.")
NEGATIVE = Error(ValueError, "A length or a split size is negative: {1}.")
SPLIT = Error(
    ValueError, "The split sizes are not one for each piece, or do not sum to the length of the axis: {0} against {1}."
)
ZERO_STEP = Error(ValueError, "The step of a slice or a range cannot be zero.")
EMPTY = Error(ValueError, "An empty axis has no maximum or minimum.")
INDEX = Error(IndexError, "An index is out of bounds for its axis: {0}, where the length is {1}.")
INDICES = Error(IndexError, "An index is out of bounds for its axis, of length {1}.")
FACTORS = Error(ValueError, "The matrices do not fit each other: {0} columns against {1} rows.")
SQUARE = Error(ValueError, "The matrix must be square, not {0} x {1}.")
SINGULAR = Error(LinAlgError, "Singular matrix.")
N_STEPS = Error(IndexError, "A scan cannot take a negative number of steps: {1}.")
SEQUENCE = Error(ValueError, "A sequence is shorter than the scan, which takes {0} steps: it has {1} rows.")
TRACE = Error(ValueError, "A scan has no room for a result: it needs {0} rows, and has {1}.")
STATE = Error(ValueError, "A step of a scan changes the length of a state to {0}, from {1}.")
ROWS = Error(ValueError, "The rows of a result have different lengths: {0}, after {1}.")
TOO_BIG = Error(ValueError, "The broadcast result is too big for an array.")
MEMORY = Error(MemoryError, "There is not enough memory for an array of {0} bytes.")


@dataclass(frozen=True)
class Site:
    error: Error
    place: str  # the op and its source line

    def exception(self, left: int, right: int) -> Exception:
        return self.error.kind(f"{self.error.message.format(left, right)}\nRaised by {self.place}.")
