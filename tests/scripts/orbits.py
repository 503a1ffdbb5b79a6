"""Integrates an oscillator for each of several dampings."""

import numpy as np
from scipy import integrate, interpolate, stats

np.random.seed(3)
peaks = []
for damping in np.linspace(0.1, 1, 20):
    start = stats.norm.rvs(size=2)
    solution = integrate.solve_ivp(lambda t, y, c=damping: [y[1], -y[0] - c * y[1]], (0, 9), start)
    curve = interpolate.CubicSpline(solution.t, solution.y[0])
    print(f"{damping:.2f}", solution.nfev)
    peaks.append(float(curve(4.5)))
np.savetxt("peaks.txt", peaks)
