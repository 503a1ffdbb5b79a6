"""An epidemic on a large linked graph, with sets of nodes."""

import random


class Person:
    def __init__(self, name):
        self.name, self.friends = name, []

    def __hash__(self):
        return self.name


random.seed(6)
people = [Person(n) for n in range(4000)]
for n, person in enumerate(people):
    person.friends += [people[(n + 1) % 4000], *random.sample(people, 2)]
ill, recovered = set(people[:5]), set()
for day in range(20):
    for person in set(ill):
        ill |= {x for x in person.friends if x not in recovered and random.random() < 0.3}
        if random.random() < 0.3:
            ill.remove(person)
            recovered.add(person)
    print(day, len(ill), [person.name for person in ill][:4])
