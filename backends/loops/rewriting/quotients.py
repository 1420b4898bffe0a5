"""Divide once where quotients have the same divisor and a factor in common.

PyTensor canonicalizes `a / s * b` to `a * b / s`, so a gradient's one division becomes one for each of its terms.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter, out2in

from ofg.backends.loops.lowering.fusible import is_uniform


def _factors(product: Any) -> list[Any]:
    if product.owner_op == pt.sqr:
        return list(product.owner.inputs) * 2
    return list(product.owner.inputs) if product.owner_op == pt.mul else [product]


@node_rewriter([pt.true_div])
def _shared_quotient(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    (product, divisor), dtype = node.inputs, node.outputs[0].type.dtype
    factors = _factors(product)
    # A division by one number is a multiplication already, and a narrower factor would be divided in its own dtype.
    if len(factors) == 1 or is_uniform(divisor) or any(v.type.dtype != dtype for v in [*factors, divisor]):
        return None
    quotients = {
        other.inputs[0]: other.outputs[0]
        for other, position in fgraph.clients[divisor]
        if other.op == pt.true_div and position == 1 and other is not node
    }
    known = [factor for factor in factors if factor in quotients]
    common = [factor for other in quotients for factor in _factors(other) if factor in factors]
    if (shared := next((factor for factor in known + common if not is_uniform(factor)), None)) is None:
        return None
    factors.remove(shared)
    return [pt.mul(quotients[shared] if shared in quotients else pt.true_div(shared, divisor), *factors)]


def share_quotients(fgraph: FunctionGraph) -> None:
    out2in(_shared_quotient).rewrite(fgraph)
