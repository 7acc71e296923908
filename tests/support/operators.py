"""Plain versions of the operators, and a condition that parts any prompts in two."""

import numpy as np
import torch
from sklearn.decomposition import KernelPCA

import isv_lens as isv
from isv_lens.models.adapter import ModelAdapter

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
GREEDY = {"max_new_tokens": 3, "do_sample": False, "repetition_penalty": 1.0}


def halving(case, questions, layer=1):
    """A condition that half of the questions meet, and which those are."""
    states = torch.stack([case.plain.wide(case.plain.ids(q), "resid")[0][layer, -1] for q in questions]).float()
    direction = torch.linalg.svd(states - states.mean(0))[2][0].clone()
    threshold = float((states @ direction).quantile(0.5))
    condition = isv.Condition("half", ModelAdapter.of(case.model).info, layer, direction, threshold, 1.0)
    return condition, (states @ direction > threshold).tolist()


def kernel_steering(positive, negative, degree, n_components):
    """By scikit-learn's transform and pre-image, in fp64."""
    both = np.concatenate([positive, negative]).astype(np.float64)
    mean, scale = both.mean(0), np.sqrt(both.var(0).sum())
    options = {"kernel": "poly", "degree": degree, "gamma": 1, "alpha": 0.1, "fit_inverse_transform": True}
    pca = KernelPCA(n_components, eigen_solver="dense", **options).fit((both - mean) / scale)
    high, low = (pca.transform((np.asarray(side) - mean) / scale).mean(0) for side in (positive, negative))
    reach = 1.5 * np.linalg.norm(both - mean, axis=1).max()

    def steer(z, alpha):
        x = z.double().numpy() - mean
        phi = pca.transform(x * np.minimum(1, reach / np.linalg.norm(x, axis=1, keepdims=True)) / scale)
        change = pca.inverse_transform(phi + alpha * (high - low)) - pca.inverse_transform(phi)
        return z + torch.tensor(scale * change).to(z)

    return steer
