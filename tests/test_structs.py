"""Named tuples that kernels take by pointer."""

import gc
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from nerfkit.compute.jit import stage
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.vectors import emitted


class Inner(NamedTuple):
    offsets: tuple
    cube: Any


class Outer(NamedTuple):
    nothing: None
    inner: Inner
    count: int
    out: Any


@emitted
def emitted_sum(code, given):
    cube, (number, index) = given.inner.cube, given.inner.offsets
    given.out[1] = cube[(cube.shape[1] + 2) * cube.shape[2] + index] + number + given.count.floats()


@stage
def both_sums(given):
    number, index = given.inner.offsets
    given.out[0] = given.inner.cube[1, 2, index] + number + given.count
    emitted_sum(given)


def test_kernels_see_every_kind_of_field_and_write_to_the_callers_memory():
    for shape, number, index, count in (((2, 3, 4), 0.5, 3, -7), ((5, 7, 2), -1e3, 0, 2**20)):
        out = torch.zeros(2)
        given = by_pointer(
            Outer(None, Inner((number, index), torch.arange(np.prod(shape)).view(shape).float()), count, out)
        )
        gc.collect()  # nothing else holds the cube
        both_sums(given)
        assert out.tolist() == [np.ravel_multi_index((1, 2, index), shape) + number + count] * 2


def test_an_array_that_is_not_contiguous_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        by_pointer(Inner((), np.zeros((3, 4))[:, :2])._replace(offsets=(1,)))
