"""Graph text from matrices, and observations with an exact covariance matrix."""

import numpy as np
import pandas as pd


def simulate_exact_covariance(rng, covariance, row_count=2000):
    """Exactly, as a huge sample would have it."""
    whitened = np.linalg.qr(np.column_stack((np.ones(row_count), rng.normal(size=(row_count, len(covariance))))))[0][
        :, 1:
    ]
    return pd.DataFrame(whitened * np.sqrt(row_count) @ np.linalg.cholesky(covariance).T).add_prefix("v")


def format_graph(names, directed, symmetric, arrow):
    edges = [f"{names[a]} -> {names[b]}" for a, b in np.argwhere(directed)]
    return "; ".join([*names, *edges, *(f"{names[a]} {arrow} {names[b]}" for a, b in np.argwhere(np.triu(symmetric)))])
