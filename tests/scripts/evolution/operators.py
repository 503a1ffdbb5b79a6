import random

history = []


class Individual:
    born = 0

    def __init__(self, genes):
        self.genes = genes
        Individual.born += 1

    @classmethod
    def new(cls, length):
        return cls([random.randint(0, 1) for _ in range(length)])


def fitness(individual):
    return sum(individual.genes)


def evolve(population, rounds):
    for _ in range(rounds):
        best = sorted(population, key=fitness, reverse=True)[:6]
        pairs = (random.sample(best, 2) for _ in population)
        population = [Individual(list(map(random.choice, zip(a.genes, b.genes)))) for a, b in pairs]
        history.append(sum(best[0].genes))
        print(history[-3:])
    return population
