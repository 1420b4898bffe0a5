"""Say how to mend what goes wrong while a user's function is traced."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_ABOUT_A_STATE = re.compile(r"same recurrent state|initial state \(`outputs_info`")  # in PyTensor's messages
_FIRST_STATE = (
    "A scan's first state must have the dtype and shape of the later ones. Write 0.0 for 0, and give it a row's dtype "
    "and shape with `first + pt.zeros_like(rows[0])`."
)


@contextmanager
def advising(kinds: tuple[type[Exception], ...], advice: str) -> Iterator[None]:
    """Errors of these kinds get the advice, unless their cause is known."""
    try:
        yield
    except Exception as error:
        note = _FIRST_STATE if _ABOUT_A_STATE.search(str(error)) else advice if isinstance(error, kinds) else None
        if note and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise
