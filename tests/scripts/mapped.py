"""Fills a memory-mapped array, from an archive that stays open."""

import tempfile

import numpy as np

with tempfile.TemporaryDirectory() as scratch:
    np.savez(f"{scratch}/modes.npz", **{f"m{k}": np.full(50, k) for k in range(20)})
    modes = np.load(f"{scratch}/modes.npz")
    field = np.memmap("field.dat", np.float32, "w+", shape=(20, 50))
    for k, row in enumerate(field):
        row += modes[f"m{k}"] + field[k - 1]
        print(k, field.sum())
    field.flush()
