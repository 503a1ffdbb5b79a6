"""Results gathered in a comprehension, with the work in a function."""

import json
import statistics

import numpy as np

np.random.seed(0)


def estimate(samples):
    hits = 0
    for batch in range(4):
        hits += int(((np.random.rand(samples, 2) ** 2).sum(1) < 1).sum())
        print(samples, batch, hits)
    return hits / samples


results = {n: estimate(n) for n in (10, 100, 1000, 2000, 3000)}
with open("pi.json", "w") as file:
    json.dump({"results": results, "mean": statistics.mean(results.values())}, file)
