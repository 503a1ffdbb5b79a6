"""Series in high precision."""

from decimal import Decimal, getcontext
from functools import cache

from mpmath import mp, mpf

getcontext().prec = 60
mp.dps = 45


@cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


e, zeta = Decimal(0), mpf(0)
for n in range(20):
    e += Decimal(1) / factorial(n)
    zeta += 1 / mpf(n + 1) ** 3
    print(e, zeta, factorial.cache_info().hits)
