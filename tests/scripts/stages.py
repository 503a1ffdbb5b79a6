"""Stages that each use a pool of processes, or call another program."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pool


def cube(x):
    return x**3


if __name__ == "__main__":
    total = 0
    for stage in range(18):
        with Pool(2) as pool:
            total += sum(pool.map(cube, range(stage)))
        with ThreadPoolExecutor(2) as threads:
            total += sum(threads.map(cube, range(3)))
        done = subprocess.run(["echo", str(total)], capture_output=True, text=True)
        print(stage, done.stdout.strip())
