"""Metropolis sampling of a two-dimensional Ising model. It knows nothing of checkpoints."""

import csv
import math
import random
import sys

SIDE = 32


def sweep(spins, temperature):
    for _ in range(SIDE * SIDE):
        i, j = random.randrange(SIDE), random.randrange(SIDE)
        around = spins[i - 1][j] + spins[(i + 1) % SIDE][j]
        around += spins[i][j - 1] + spins[i][(j + 1) % SIDE]
        cost = 2 * spins[i][j] * around
        if cost <= 0 or random.random() < math.exp(-cost / temperature):
            spins[i][j] *= -1


def main(sweeps):
    random.seed(1)
    spins = [[1] * SIDE for _ in range(SIDE)]
    with open("magnetisation.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["temperature", "sweep", "magnetisation"])
        for temperature in (step / 10 for step in range(15, 35)):
            total = 0.0
            for number in range(sweeps):
                sweep(spins, temperature)
                magnetisation = sum(map(sum, spins)) / SIDE**2
                table.writerow([temperature, number, magnetisation])
                total += abs(magnetisation)
            print(f"T = {temperature:.1f}  |m| = {total / sweeps:.4f}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
