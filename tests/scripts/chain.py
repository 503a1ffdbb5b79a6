"""A Markov chain with a closure, a decorator and a timer."""

import functools
import time

import numpy as np


def timed(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        print("took a sane time:", 0 < time.perf_counter() - start < 100)
        return result

    return wrapper


def gaussian(mean):
    return lambda x: -0.5 * np.sum((x - mean) ** 2)


@timed
def sample(log_p, steps):
    state = np.random.RandomState(2)
    chain = np.zeros((steps, 2))
    for i in range(1, steps):
        proposal = chain[i - 1] + state.normal(size=2)
        accept = np.log(state.rand()) < log_p(proposal) - log_p(chain[i - 1])
        chain[i] = proposal if accept else chain[i - 1]
        if i % 25 == 0:
            print(i, chain[:i].mean(0))
    return chain


np.set_printoptions(precision=12)
np.save("chain.npy", sample(gaussian(np.array([1.0, 2.0])), steps=500))
