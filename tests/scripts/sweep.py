"""A parameter sweep with a progress bar, written to CSV."""

import csv
import itertools

from tqdm import tqdm


def logistic(r, x):
    for _ in range(500):
        x = r * x * (1 - x)
    print(r, x)
    return {"r": r, "x": x, "note": "a,b\nc"}


with open("sweep.csv", "w", newline="") as file:
    writer = csv.DictWriter(file, ["r", "x", "note"])
    writer.writeheader()
    for r, start in tqdm(list(itertools.product((2.9, 3.3, 3.7, 3.9), (0.1, 0.2, 0.3, 0.4, 0.6)))):
        writer.writerow(logistic(r, start))
