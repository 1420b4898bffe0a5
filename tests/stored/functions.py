"""Functions that between them use each instruction that a stored one may have.

As a program, this stores them with the Python that runs it: `python - functions_3.12.pickle < functions.py`.
"""

import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import cloudpickle

SCALE, LOG = 3, []


def operators(x, y=5, /, z=2, *rest, k=1, **others):
    results = [x + y, x - y, x * z, x / y, x // z, x % y, x**z, x << 1, x >> 1, x & y, x | y, x ^ y, -x, +x, ~x, not x]
    results += [x < y <= 9, x == y, x != y, x > y, x >= y, x is k, x is not k, x in rest, x not in rest, (x and y) or z]
    x -= y
    x **= 2
    x |= k
    x, y = y, x
    return results, x, y, rest, others, None if k is None else 1, None if k is not None else 2


def containers(n):
    first, *middle, last = values = [*range(n), SCALE]
    table = {"a": first, "b": last} | {n: n, n + 1: 0, **dict.fromkeys("c")}
    values[0], values[1:3] = 7, middle[::-1]
    values[-1] += 1
    del values[2], table["a"], first
    pairs = {i: {j * n for j in range(i) if j % 2} for i in range(4)}
    return (
        values[1:],
        list(table.items()),
        pairs,
        {*middle, n},
        (*middle, n),
        [-i for i in middle],
        operators(*values, **{"q": 1}),
    )


def text(n):
    return f"{n} {n / 7:.{n}f} {'é'!a:>9} {'x'!r} {n!s}"


def closures(n):
    def counter(step: int = 1, *, times=2):
        nonlocal n
        n += step * times * SCALE
        return n

    scaled = [lambda i=i: i * counter() for i in range(3)]
    results = counter(), counter(2, times=1), [f() for f in scaled], counter.__annotations__
    del n
    with suppress(NameError):
        return counter()
    return results


def loops(n):
    total = 0
    while n:
        n -= 1
        for i in range(n):
            if i == 1:
                continue
            if i > 2:
                break
            total += i
        else:
            total += 100
    return total


def generators(n):
    def inner():
        try:
            return (yield 1) + (yield 2)
        except KeyError:
            return (yield 3)
        except OSError:
            return 4
        finally:
            LOG.append("closed")

    def outer():
        yield (yield from inner())
        yield from range(n)

    running, early = outer(), outer()
    LOG.clear()
    found = [next(running), running.send(10), running.send(20), *running, next(early), early.throw(KeyError())]
    found += [next(caught := outer()), caught.throw(OSError())]
    early.close()
    return found, sum(i * n for i in range(n)), list(LOG)


def exceptions(n):
    @contextmanager
    def noting():
        try:
            yield n
        except KeyError as error:
            seen.append(repr(error))

    seen = []
    with noting() as given:
        seen.append({}[given])
    for action in lambda: next(iter([])), lambda: 1 / 0, lambda: n:
        try:
            try:
                late = action()
                assert late < 0, "positive"
            except ZeroDivisionError as error:
                raise ValueError("wrapped") from error
            except StopIteration:
                raise
            finally:
                seen.append("finally")
        except (ValueError, StopIteration, AssertionError) as error:
            seen.append((type(error), type(error.__cause__)))
    return seen, late


def classes(n):
    import os.path
    from math import floor

    global COUNT
    COUNT = floor(n / 2)

    class Base(list):
        size, spare = n + SCALE, 0
        del spare

        def append(self, value):
            super().append(value * self.size)

    @dataclass
    class Point:
        x: int = COUNT

    made = Base()
    made.append(Point().x)
    made.note = 1
    del made.note, COUNT
    return list(made), vars(made), os.path.basename("a/b")


def patterns(n):
    def kind(value):
        match value:
            case [x, *rest] if rest:
                return x, rest
            case {"k": x}:
                return x
            case int(x) | slice(stop=x):
                return -x
        return None

    return list(map(kind, [[1, 2], [1], "ab", {"k": n}, {}, n, slice(2), 1.5]))


async def asynchronous(n):
    await n


FUNCTIONS = [partial(operators, k=3), containers, text, closures, loops, generators, exceptions, classes, patterns]

if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        cloudpickle.dump({"working": cloudpickle.dumps(FUNCTIONS), "refused": cloudpickle.dumps(asynchronous)}, file)
