"""A stochastic simulation written as a generator, and an event queue."""

import heapq
import random
from contextlib import redirect_stdout


def reactions(count, rng):
    now = 0.0
    while count:
        now += rng.expovariate(count)
        count -= 1
        if count % 10 == 0:
            print("left", count)
            yield now, count


queue = []
for event in reactions(120, random.Random(1)):
    heapq.heappush(queue, (event[0] % 0.1, event))
with open("events.txt", "w") as file, redirect_stdout(file):
    while queue:
        print(heapq.heappop(queue))
print("done")
