"""Gradient descent on bare tensors, then an online classifier."""

import numpy as np
import torch
from sklearn.linear_model import SGDClassifier

generator = torch.Generator().manual_seed(3)
x = torch.randn(50, 3, generator=generator)
w = torch.zeros(3, requires_grad=True)
for step in range(10):
    loss = ((x @ w - x[:, 0] + 0.1 * torch.randn(50, generator=generator)) ** 2).mean()
    loss.backward()
    print(step, loss)
    with torch.no_grad():
        w -= 0.1 * w.grad
    w.grad.zero_()
classifier = SGDClassifier(random_state=0)
for batch in np.array_split(x.numpy(), 10):
    classifier.partial_fit(batch, batch[:, 0] > 0, classes=[False, True])
    print(classifier.coef_)
