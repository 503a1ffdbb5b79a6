"""Metropolis sampling of a two-dimensional Ising model."""

import math
import random

random.seed(2)
L = 12
spins = [[random.choice((-1, 1)) for _ in range(L)] for _ in range(L)]
with open("ising.dat", "w") as out:
    for T in (1.5, 2.3, 3.0):
        for sweep in range(8):
            for _ in range(L * L):
                i, j = random.randrange(L), random.randrange(L)
                around = spins[i - 1][j] + spins[(i + 1) % L][j] + spins[i][j - 1]
                dE = 2 * spins[i][j] * (around + spins[i][(j + 1) % L])
                if dE <= 0 or random.random() < math.exp(-dE / T):
                    spins[i][j] *= -1
            m = sum(map(sum, spins)) / L**2
            out.write(f"{T} {sweep} {m}\n")
            print(T, sweep, m)
