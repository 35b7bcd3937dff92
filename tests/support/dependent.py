"""Tables whose rows depend on each other, or share batch shifts, drawn without pplci. x raises y by `EFFECT`."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

EFFECT = 0.5


def sample_cluster_indices(rng, clusters):
    """Each row's cluster. Sizes are lognormal around 20, and the largest of 25 is about 30 times the smallest."""
    return np.repeat(np.arange(clusters), np.ceil(rng.lognormal(2.7, 0.8, clusters)).astype(int))


def sample_correlated_errors(rng, cluster, correlation=0.3):
    return np.sqrt(correlation) * rng.normal(size=cluster.max() + 1)[cluster] + np.sqrt(1 - correlation) * rng.normal(
        size=len(cluster)
    )


def _simulate_chain(noise, x=None):
    """z -> x -> y and z -> y. `x` holds do-values, and NaN elsewhere."""
    z = noise()
    observed = 0.6 * z + noise()
    treatment = observed if x is None else np.where(np.isnan(x), observed, x)
    frame = pd.DataFrame({"z": z, "x": treatment, "y": EFFECT * treatment + 0.6 * z + noise()})
    return frame if x is None else frame.assign(do=np.where(np.isnan(x), "", "x"))


def simulate_observational_clusters(rng, clusters):
    cluster = sample_cluster_indices(rng, clusters)
    return _simulate_chain(lambda: sample_correlated_errors(rng, cluster)).assign(site=cluster)


def simulate_cluster_randomized_trial(rng, clusters):
    """Half of the clusters are treated."""
    cluster = sample_cluster_indices(rng, clusters)
    x = rng.permutation(np.arange(clusters) % 2)[cluster] * 1.0
    return _simulate_chain(lambda: sample_correlated_errors(rng, cluster), x).assign(site=cluster)


def simulate_within_cluster_trial(rng, clusters):
    """The effect differs between clusters, which makes the rows of one dependent even within it."""
    cluster = sample_cluster_indices(rng, clusters)
    frame = _simulate_chain(lambda: sample_correlated_errors(rng, cluster), (rng.random(len(cluster)) < 0.5) * 1.0)
    frame["y"] += 0.4 * rng.normal(size=clusters)[cluster] * frame["x"]
    return frame.assign(site=cluster)


def simulate_constant_cluster_trial(rng, clusters):
    """Half of the clusters are controls, and the others have x set to 2."""
    cluster = sample_cluster_indices(rng, clusters)
    x = np.where(rng.permutation(np.arange(clusters) % 2)[cluster], 2.0, np.nan)
    return _simulate_chain(lambda: sample_correlated_errors(rng, cluster), x).assign(site=cluster)


def simulate_binary_cluster_trial(rng, clusters):
    """Symmetric about one half, with a risk difference of `BINARY_EFFECT`."""
    cluster = sample_cluster_indices(rng, clusters)
    x = rng.permutation(np.arange(clusters) % 2)[cluster]
    probability = 0.4 + BINARY_EFFECT * x + 0.6 * (expit(2 * rng.normal(size=clusters)) - 0.5)[cluster]
    return pd.DataFrame({"x": x, "y": (rng.random(len(x)) < probability) * 1, "site": cluster})


BINARY_EFFECT = 0.2


def simulate_time_series(rng, row_count, persistence=0.8, experiment=False):
    """Every error is AR(1). In the experiment, x is set to a slowly drifting value in the second half."""

    def sample_errors():
        return lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], rng.normal(size=row_count + 100))[100:]

    x = np.where(np.arange(row_count) < row_count // 2, np.nan, 2 * sample_errors()) if experiment else None
    return _simulate_chain(sample_errors, x).assign(day=np.arange(row_count))


def simulate_batches(rng, count, experiment=False):
    """Each batch of 20 rows shifts every variable alike. Later batches hold more of the rows that set x to 5."""
    batch = np.repeat(np.arange(count), 20)
    offset = (rng.normal(size=count) + np.linspace(0, 2, count))[batch]
    treated = rng.random(len(batch)) < np.linspace(0.1, 0.8, count)[batch]
    frame = _simulate_chain(
        lambda: offset + rng.normal(size=len(batch)), np.where(treated, 5.0, np.nan) if experiment else None
    )
    return frame.assign(plate=[f"plate {index}" for index in batch])
