"""Let objects that hold a user's lambdas and local functions go through plain pickle."""

import pickle
from contextvars import ContextVar
from typing import Any, SupportsIndex

_inside_cloudpickle = ContextVar("inside_cloudpickle", default=False)


class HoldsFunctions:
    def _holds_functions(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A rule may refer back to its op, so the whole object goes into one stream, not each function.
        if _inside_cloudpickle.get() or not self._holds_functions():
            return super().__reduce_ex__(protocol)
        import cloudpickle

        token = _inside_cloudpickle.set(True)
        try:
            return pickle.loads, (cloudpickle.dumps(self),)
        finally:
            _inside_cloudpickle.reset(token)
