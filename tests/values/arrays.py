import numpy as np

np.random.seed(1)
np.set_printoptions(precision=3, suppress=True)
np.seterr(divide="raise")
grid = np.arange(24.0).reshape(4, 6).copy()
inner, flipped, column = grid[1:-1, 1:-1], grid[::-1].T, grid[:, 2]
windows = np.lib.stride_tricks.sliding_window_view(grid[0], 3)
fortran, scalar, dates = np.asfortranarray(grid), np.array(2.5), np.array(["2020"], "M8[D]")
shuffled = np.empty_like(np.zeros((2, 3, 4)).transpose(1, 2, 0)); shuffled[:] = 1; face = shuffled[0]
objects = np.array([[1], "a", None, 2.0], dtype=object); some = objects[1:]
raw = bytearray(16); words = np.frombuffer(raw, np.int32)
records = np.zeros(3, [("x", "f8"), ("n", "i4")]); xs = records["x"]
masked, matrix = np.ma.masked_less(grid[0], 2, copy=False), np.matrix(grid, copy=False)
frozen = grid[2]; frozen.flags.writeable = False
rng, legacy, empty = np.random.default_rng(3), np.random.RandomState(4), np.zeros((0, 3))
half, flat, large = np.vectorize(lambda x: x / 2), grid.flat, np.zeros(20000)
for (index, row), place in zip(enumerate(records), np.ndindex(2, 2)):
    inner += rng.normal(); row["x"] = legacy.normal(); words[index] = 7; some[0] = index; face += 1
    with np.errstate(divide="ignore"), np.printoptions(precision=1):
        large[index] = np.random.normal(); scalar += 1
        print(np.float64(1) / 0, flipped[1], place, next(flat))
    print(grid.sum(), column, windows[0], fortran.flags.f_contiguous, inner.base is grid, xs, raw[:9])
    print(objects, masked, matrix.sum(), frozen.flags.writeable, shuffled.sum(), shuffled.strides)
    print(np.geterr(), rng.spawn(1)[0].random(), half(column), scalar, dates, empty.shape, large.sum())
grid[0] += 1
print(windows[0], masked, grid.flags.owndata)
