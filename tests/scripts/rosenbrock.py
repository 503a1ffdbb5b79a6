"""One long call to a SciPy optimiser."""

from scipy.optimize import minimize

calls = 0


def objective(x):
    global calls
    calls += 1
    value = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    if calls % 8 == 0:
        print(calls, value)
    return value


result = minimize(objective, [-1.2, 1.0], method="Nelder-Mead")
print(result.x, result.nfev)
