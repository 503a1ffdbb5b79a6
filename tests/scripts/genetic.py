"""A genetic algorithm, with its operators in a module of the user's."""

import random

from evolution import operators
from evolution.operators import Individual

random.seed(9)
population = [Individual.new(24) for _ in range(20)]
for generation in range(2):
    population = operators.evolve(population, rounds=9)
    print("generation", generation, Individual.born, operators.history[-1])
