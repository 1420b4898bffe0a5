import pytest

from examples import enzyme, kepler


@pytest.mark.slow
@pytest.mark.parametrize("example", [kepler, enzyme], ids=["kepler", "enzyme"])
def test_an_example_recovers_the_values_that_it_simulated(example):
    posterior = example.main(draws=300)
    for name, value in example.TRUTH.items():
        draws = posterior[name].values
        assert abs(draws.mean() - value) < 3.5 * draws.std() < 0.5 * value
