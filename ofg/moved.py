"""The modules that stored pickles name, and that have moved since. Importing an old name gives today's module.

A pickle holds classes by module and name, and also every function that a rule calls, private ones included.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "ofg.graphs": "ofg.graph.rebuilding",
    "ofg.body": "ofg.graph.body",
    "ofg.retyping": "ofg.graph.retyping",
    "ofg.expansion": "ofg.graph.expansion",
    "ofg.links": "ofg.autodiff.links",
    "ofg.reverse": "ofg.autodiff.reverse",
    "ofg.forward": "ofg.autodiff.forward",
    "ofg.respelling": "ofg.autodiff.patterns",
    "ofg.zeros": "ofg.autodiff.symbolic_zeros",
    "ofg.rules": "ofg.autodiff.rules",
    "ofg.derivatives": "ofg.autodiff.derivatives",
    "ofg.products": "ofg.autodiff.api",
    "ofg.op_from_graph": "ofg.composite.op_from_graph",
    "ofg.derivative_ops": "ofg.composite.derivative_ops",
    "ofg.batching": "ofg.composite.batching",
    "ofg.tracing": "ofg.composite.decorator",
    "ofg.traces": "ofg.composite.trace_cache",
    "ofg.report": "ofg.composite.connections",
    "ofg.switch": "ofg.rewriting.enabling",
    "ofg.gradients.product": "ofg.gradients.prod",
    "ofg.gradients.slopes": "ofg.gradients.likelihoods.slopes",
    "ofg.gradients.series": "ofg.gradients.likelihoods.series",
    "ofg.gradients.tails": "ofg.gradients.likelihoods.tails",
    "ofg.gradients.families": "ofg.gradients.likelihoods.families",
    "ofg.gradients.mixture": "ofg.gradients.likelihoods.mixture",
    "ofg.backends.torch.linker": "ofg.backends.torch.link.linker",
    "ofg.backends.torch.function": "ofg.backends.torch.autograd.function",
}


class _Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_Redirect())
