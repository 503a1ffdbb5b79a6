"""A compiled kernel that draws from Numba's own generator."""

import numba
import numpy as np


@numba.njit
def seed(value):
    np.random.seed(value)


@numba.njit
def walk(steps):
    position = 0.0
    for _ in range(steps):
        position += np.random.normal()
    return position


seed(4)
for block in range(18):
    print(block, walk(1000))
