"""Cross-validation over a grid, by hand."""

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, ParameterGrid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

np.random.seed(1)
X, y = make_classification(150)
for parameters in ParameterGrid({"max_depth": [2, 4], "n_estimators": [3, 5]}):
    for train, test in KFold(5, shuffle=True).split(X):
        model = make_pipeline(StandardScaler(), RandomForestClassifier(**parameters))
        model.fit(X[train], y[train])
        print(parameters)
        score = model.score(X[test], y[test])
        with open("scores.txt", "a") as file:
            file.write(f"{score}\n")
