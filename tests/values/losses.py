"""What pickle, left to itself, would lose."""
import collections, math, re, warnings
import numpy as np

class Histogram(collections.Counter):
    weight = 0
class Tree(collections.defaultdict):
    def __init__(self):
        super().__init__(Tree)
class Window(collections.deque):
    def __init__(self):
        super().__init__(maxlen=2)

np.polynomial.set_default_printstyle("ascii")
warnings.showwarning = lambda message, *_, **__: print(message)
histogram, tree, window, counter = Histogram(), Tree(), Window(), collections.Counter()
values, best, counter.label, match = [1.0, np.nan, float("nan")], math.inf, "a", re.search("b(.)", "abc")
for n in range(2):
    histogram.weight += 1.5; tree[n][n]; window.extend([n, n, 7]); warnings.warn("once")
    print(histogram.weight, len(tree), window, counter.label, match.span(1), np.polynomial.Polynomial([1, 2, 3]))
    print([x is np.nan for x in values], values.count(np.nan), best is math.inf)
