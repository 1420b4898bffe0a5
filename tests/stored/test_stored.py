"""What a release stored still loads, and gives the gradients that it gave then."""

import lzma
import pickle
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.stored.objects import GRADIENTS

VERSION_1 = Path(__file__).with_name("version_1.pickle.xz")

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="The rules are stored as Python 3.12 bytecode.")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("make", GRADIENTS)
def test_version_1_gives_the_same_gradients(make):
    stored, expected = pickle.loads(lzma.decompress(VERSION_1.read_bytes()))[make.__name__]
    for got, wanted in zip(GRADIENTS[make](pickle.loads(stored)), expected, strict=True):
        assert wanted.any()
        assert_allclose(got, wanted, rtol=1e-10, equal_nan=False, strict=True)
