"""Points that hide faults. At a symmetric matrix a dropped transpose changes nothing, and at 1 nor does a power."""

import numpy as np

from ofg.testing.constraints import satisfies
from ofg.testing.findings import CheckFailed
from ofg.testing.subject import Subject

_JITTER = 0.1  # of each element


def is_special(subject: Subject) -> bool:
    """Whether the inputs to differentiate in hold a zero, a one, or one size twice, as a symmetric matrix does."""
    sizes = abs(np.concatenate([subject.point[i].ravel() for i in subject.wrt]))
    sizes = np.sort(np.append(sizes[np.isfinite(sizes)], [0, 1]))
    return bool((sizes[1:] == sizes[:-1]).any())


def nearby(subject: Subject, rng: np.random.Generator) -> Subject | None:
    """The subject at an ordinary point, if there is one nearby where its values are as finite."""
    for attempt in range(12):
        point = list(subject.point)
        for i in subject.wrt:
            # A zero or a one is often the end of a domain, so each moves toward the other first.
            inward = np.where(point[i] == 0, 1, -np.sign(point[i])) * (-1) ** (attempt % 2)
            move = inward * subject.constraints[i].sizes(point[i]) * rng.uniform(0.1, 1, point[i].shape)
            point[i] = point[i] + _JITTER / 4 ** (attempt // 2) * move
        moved = subject.at(point)
        if all(subject.constraints[i].holds(moved.point[i][None])[0] for i in subject.wrt) and _is_like(moved, subject):
            return moved
    return None


def _is_like(moved: Subject, subject: Subject) -> bool:
    try:
        return all(np.array_equal(np.isfinite(moved.values[j]), np.isfinite(subject.values[j])) for j in subject.of)
    except CheckFailed:
        return False


def undeclared(subject: Subject, i: int) -> str | None:
    """A constraint that the input meets, as it hardly would by chance, and that the caller did not name."""
    array = subject.point[i]
    if subject.constraints[i].names or array.dtype.kind != "f" or array.shape[-1:] in [(), (0,), (1,)]:
        return None
    return next((name for name in ("positive_definite", "symmetric", "simplex") if satisfies(array, name)), None)
