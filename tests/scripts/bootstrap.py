"""Bootstrap statistics by group, appended to a table."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(5)
data = pd.DataFrame({"site": rng.choice(list("abcde"), 300), "value": rng.normal(size=300)})
first = True
for site, group in data.groupby("site"):
    means = pd.Series(dtype=float)
    for k in range(4):
        means.loc[k] = group["value"].sample(frac=1, replace=True, random_state=rng).mean()
        print(site, k, means[k])
    means.describe().to_frame(site).T.to_csv("summary.csv", mode="a", header=first)
    first = False
