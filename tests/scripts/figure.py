"""Adds a curve to one figure at each step."""

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt
import numpy as np

plt.rcParams["lines.linewidth"] = 3
plt.figure(figsize=(3, 2))
t = np.linspace(0, 1, 50)
for n in range(18):
    plt.plot(t, t**n, label=str(n))
    print(n)
plt.title("powers")
plt.savefig("powers.png")
