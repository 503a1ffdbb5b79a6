"""Seeded data of the kinds that simulations hold."""

import numpy


def turbulent(side=256, seed=1):
    """Random phases under Kolmogorov's spectrum, damped at the smallest scales. Unit variance."""
    chance = numpy.random.default_rng(seed)
    whole, half = numpy.fft.fftfreq(side, 1 / side), numpy.fft.rfftfreq(side, 1 / side)
    wave = numpy.sqrt(whole[:, None, None] ** 2 + whole[:, None] ** 2 + half**2)
    wave[0, 0, 0] = numpy.inf
    amplitude = wave ** (-11 / 6) * numpy.exp(-((4 * wave / side) ** 2))
    modes = amplitude * numpy.exp(2j * numpy.pi * chance.random(wave.shape))
    field = numpy.fft.irfftn(modes, (side,) * 3, (0, 1, 2))
    return field / field.std()


def smooth(side=256, seed=1):
    """A long wave, and a few broad hot spots."""
    chance = numpy.random.default_rng(seed)
    x, y, z = numpy.ogrid[0 : 1 : side * 1j, 0 : 1 : side * 1j, 0 : 1 : side * 1j]
    field = numpy.sin(6 * x) * numpy.cos(5 * y) * numpy.sin(4 * z + 1)
    for a, b, c in chance.random((4, 3)):
        field += numpy.exp(-20 * ((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2))
    return field


def particles(side=256, seed=1):
    """Rows of x, y and z: molecules of three atoms, in no order, in a box 100 wide."""
    chance = numpy.random.default_rng(seed)
    centres = 100 * chance.random((side**3 // 9, 1, 3))
    return (centres + chance.normal(0, 0.5, (len(centres), 3, 3))).reshape(-1, 3)
