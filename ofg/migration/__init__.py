"""Load pickles that were written under Python 3.12 or 3.13. Use it in place of `pickle`, and store the result again.

A pickle holds an op's function and rules as bytecode, which only the version of Python that wrote it can run.
"""

import io
import pickle
import types
from typing import IO, Any

from ofg.migration.stand_ins import code_from_pickle


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is pickle.loads:  # as an op is a pickle within the pickle
            return loads
        if module.startswith("cloudpickle") and name == "_builtin_type":
            return lambda kind: code_from_pickle if found(kind) is types.CodeType else found(kind)
        return found


def load(file: IO[bytes], **options: Any) -> Any:
    """As `pickle.load`, and no safer: load only what you trust."""
    return Unpickler(file, **options).load()


def loads(data: bytes, **options: Any) -> Any:
    """As `pickle.loads`, and no safer: load only what you trust."""
    return load(io.BytesIO(data), **options)
