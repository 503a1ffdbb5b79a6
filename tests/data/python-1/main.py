"""Frozen, with the snapshot beside it: an edit here would be refused."""

import collections
import csv
import dataclasses
import enum
import functools
import logging
import os
import random

import ckptwrap


class Kind(enum.Enum):
    ODD = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


@functools.cache
def noise(key):
    return random.random()


def squares():
    for n in range(4):
        yield n * n


class Walk:
    def __init__(self, table):
        seen, recent = {64, 128, Point(1).x}, collections.deque(maxlen=2)
        for square, (key, value) in zip(squares(), dict.fromkeys("abcd", Kind.ODD).items()):
            recent.append(square)
            table.writerow([key, value, *recent, *seen, noise(square % 2), Point(square)])
            logging.info(key)
            if square == 1:
                ckptwrap.save_now()
                if "STOP" in os.environ:
                    os._exit(1)


random.seed(1)
logging.basicConfig(filename="log", format="%(message)s", level=logging.INFO)
with open("table.csv", "w", newline="") as file:
    try:
        raise KeyError("handled")
    except KeyError:
        Walk(csv.writer(file))
