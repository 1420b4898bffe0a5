"""Put every graph through Torch's default compiler: `python -m tests.backends.torch.sweep [name ...]`."""

import sys

from ofg.backends.torch import mode
from tests.backends.torch.graphs import GRAPHS, STATIC
from tests.backends.torch.support import Counter, relinked
from tests.backends.torch.test_graphs import assert_agree, prepare

if __name__ == "__main__":
    for name in sys.argv[1:] or GRAPHS:
        function, reference, arguments = prepare(name)
        counter = Counter("inductor")
        compiled = relinked(function, mode(compile={"backend": counter, "fullgraph": name in STATIC}))
        for n in range(5, 15):
            assert_agree(compiled, reference, arguments(n))
        print(f"{name}: {counter.n_graphs} graphs", flush=True)
        assert counter.n_graphs <= 2 or name not in STATIC
