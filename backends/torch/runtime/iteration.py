"""Iterate an elementwise step on whole tensors, where each element stops in its own time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def iterate(
    step: Callable[..., Sequence[Tensor]], limit: Tensor, state: Sequence[Tensor], fixed: Sequence[Tensor], until: bool
) -> list[Tensor]:
    """Replace `state` by `step(*state, *fixed)`, at most `limit` times, and return it.

    With `until`, the step also returns whether to stop, and that flag is the last result.
    """
    shape = torch.broadcast_tensors(limit, *state, *fixed)[0].shape
    results = [x.expand(shape).clone(memory_format=torch.contiguous_format).view(-1) for x in state]
    if until:
        results.append(torch.zeros(shape.numel(), dtype=torch.bool, device=limit.device))

    def keep(tensors: Sequence[Tensor], chosen: Tensor) -> list[Tensor]:
        return [x.index_select(0, chosen) if x.ndim else x for x in tensors]

    places = (limit > 0).expand(shape).flatten().nonzero()[:, 0]
    operands = [x.reshape(()) if x.numel() == 1 else x.expand(shape).flatten() for x in [limit, *state, *fixed]]
    limit, *operands = keep(operands, places)
    n_state, n_running, n_steps = len(state), len(places), 0
    is_running = torch.ones_like(places, dtype=torch.bool)
    first_limit = int(limit.min()) if n_running else 0
    while n_running:
        outputs = step(*operands)
        operands[:n_state] = outputs[:n_state]
        n_steps += 1
        if n_steps >= first_limit:
            stops = (limit <= n_steps) | outputs[-1] if until else limit <= n_steps
        elif until:
            stops = outputs[-1]
        else:
            continue
        stopped = (stops & is_running).nonzero()[:, 0]
        if len(stopped):
            targets = places[stopped]
            for result, final in zip(results, keep(outputs, stopped), strict=True):
                result[targets] = final
            is_running[stopped] = False
            n_running -= len(stopped)
            # Finished elements stay in the arrays until there are enough of them to repay a copy.
            if 0 < n_running < 0.75 * len(places):
                limit, places, is_running, *operands = keep(
                    [limit, places, is_running, *operands], is_running.nonzero()[:, 0]
                )
    return [result.view(shape) for result in results]
