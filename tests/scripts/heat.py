"""An explicit solver for the heat equation, which works on views."""

from pathlib import Path

import numpy as np

OUT = Path(__file__).resolve().parent / "frames"


def main():
    OUT.mkdir()
    u = np.zeros((130, 130))
    u[60:70, 60:70] = 100
    core, north, south, west, east = (
        u[1:-1, 1:-1],
        u[:-2, 1:-1],
        u[2:, 1:-1],
        u[1:-1, :-2],
        u[1:-1, 2:],
    )
    step = 0
    while step < 200:
        core += 0.2 * (north + south + west + east - 4 * core)
        step += 1
        if step % 10 == 0:
            np.save(OUT / f"u{step}.npy", u)
            print(step, u.max())


if __name__ == "__main__":
    main()
