import numpy as np
import pandas as pd

pd.set_option("display.precision", 2)
frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": ["x", "y", "x"], "t": pd.date_range("2020", periods=3)})
lazy, column, indexed = frame.copy(deep=False), frame["a"], frame.set_index("a")
kinds = frame["b"].astype("category")
groups = iter(frame.groupby("b"))
for (index, row), record in zip(frame.iterrows(), lazy.itertuples()):
    frame.loc[index, "a"] = np.pi * (index + 1)
    print(row["b"], record, lazy["a"].tolist(), column.tolist(), indexed.index.tolist())
    column.iloc[2] = -index
    print(frame, kinds.cat.codes.tolist(), next(groups, ["none"])[0])
