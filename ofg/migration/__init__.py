"""Load pickles that were written under Python 3.12 or 3.13. Use it in place of `pickle`, and store the result again.

A pickle holds an op's function and rules as bytecode, which only the version of Python that wrote it can run.
"""

import io
import pickle
import types
from typing import IO, Any

from ofg.migration.stand_ins import code_from_pickle

__all__ = ["Unpickler", "load", "loads"]


class Unpickler(pickle.Unpickler):
    """As `pickle.Unpickler`, for what `load` takes. With it, this module serves as `torch.load`'s `pickle_module`.

    Examples
    --------
    >>> import io
    >>> import pickle
    >>> import ofg
    >>> stored = io.BytesIO(pickle.dumps(ofg.op(lambda x: 2 * x)))
    >>> ofg.migration.Unpickler(stored).load()(3.0).eval().item()
    6.0
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is pickle.loads:  # as an op is a pickle within the pickle
            return loads
        if module.startswith("cloudpickle") and name == "_builtin_type":
            return lambda kind: code_from_pickle if found(kind) is types.CodeType else found(kind)
        return found


def load(file: IO[bytes], **options: Any) -> Any:
    """As `pickle.load`, but also for ops that were pickled under Python 3.12 or 3.13. Load only what you trust.

    Parameters
    ----------
    file : binary file
    **options
        Those of `pickle.load`.

    Returns
    -------
    object
        It can be pickled again as usual.

    Examples
    --------
    >>> import io
    >>> import pickle
    >>> import ofg
    >>> stored = pickle.dumps(ofg.op(lambda x: 2 * x))
    >>> ofg.migration.load(io.BytesIO(stored))(3.0).eval().item()
    6.0
    """
    return Unpickler(file, **options).load()


def loads(data: bytes, **options: Any) -> Any:
    """As `pickle.loads`, but also for ops that were pickled under Python 3.12 or 3.13. Load only what you trust.

    Parameters
    ----------
    data : bytes
    **options
        Those of `pickle.loads`.

    Returns
    -------
    object
        It can be pickled again as usual.

    Examples
    --------
    >>> import pickle
    >>> import ofg
    >>> stored = pickle.dumps(ofg.op(lambda x: 2 * x))
    >>> ofg.migration.loads(stored)(3.0).eval().item()
    6.0
    """
    return load(io.BytesIO(data), **options)
