"""Opens an HDF5 file for each frame."""

import h5py
import numpy as np

rng = np.random.default_rng(0)
for frame in range(18):
    with h5py.File("frames.h5", "a") as file:
        dataset = file.create_dataset(f"frame{frame}", data=rng.random(9), track_times=False)
        count = len(file)
    print(frame, count)
