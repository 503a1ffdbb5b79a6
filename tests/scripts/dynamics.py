"""Langevin dynamics in a class, with a log file and a binary trajectory."""

import argparse
import logging
from dataclasses import dataclass

import numpy as np

log = logging.getLogger("md")


@dataclass
class Parameters:
    dt: float = 0.01
    friction: float = 0.5


class Simulation:
    def __init__(self, parameters, seed):
        self.p, self.rng = parameters, np.random.default_rng(seed)
        self.x = self.rng.normal(size=(20, 3))
        self.v = np.zeros_like(self.x)
        self.trajectory = open("md.bin", "wb")  # noqa: SIM115
        self.run(steps=8, label="warm-up")

    def run(self, steps, label="production"):
        for step in range(steps):
            noise = self.rng.normal(size=self.x.shape)
            self.v += self.p.dt * (-self.x - self.p.friction * self.v) + 0.1 * noise
            self.x += self.p.dt * self.v
            self.x.tofile(self.trajectory)
            log.debug("%s %d", label, step)
            print(label, step, (self.v**2).mean())


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=15)
arguments = parser.parse_args()
logging.basicConfig(filename="md.log", level=logging.DEBUG, format="%(name)s %(message)s")
simulation = Simulation(Parameters(), seed=1)
simulation.run(arguments.steps)
simulation.trajectory.close()
