"""Random systems for joint and natural effects, with true values by brute-force simulation of the counterfactuals."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import pplci

BASELINE = ("c1", "c2", "c3")
CURVES = (np.sin, np.abs, np.tanh, lambda z: z**2 / 2, lambda z: (z > 0.5) * 1.5, lambda z: np.exp(z.clip(max=3) / 2))


class Node(NamedTuple):
    parents: tuple
    terms: list
    """Functions of a dict of columns. The first is the constant."""
    coefficients: np.ndarray
    is_binary: bool
    is_heteroskedastic: bool

    def build_matrix(self, columns):
        return np.column_stack([term(columns) for term in self.terms])

    def compute_mean(self, columns):
        index = self.build_matrix(columns) @ self.coefficients
        return expit(index) if self.is_binary else index

    def compute_values(self, columns, noise):
        """`noise` is standard normal."""
        mean = self.compute_mean(columns)
        if self.is_binary:
            return (ndtr(noise) < mean) * 1.0
        scale = 0.5 + expit(3 * columns[self.parents[-1]] - 1.5) if self.is_heteroskedastic else 1.0
        return mean + scale * noise


class System(NamedTuple):
    nodes: dict
    """In causal order, after `BASELINE`. The last is y."""
    options: dict
    """Those of `pplci.effect` that select the query, with its `cause`."""

    @property
    def graph(self):
        return "; ".join(f"{parent} -> {name}" for name, node in self.nodes.items() for parent in node.parents)

    def draw_noise(self, rng, row_count, cluster_size=1):
        """Of unit variance. In clusters, a fifth of that is shared."""
        shared = rng.normal(size=(len(BASELINE) + len(self.nodes), row_count // cluster_size)).repeat(cluster_size, 1)
        noise = shared if cluster_size == 1 else 0.2**0.5 * shared + 0.8**0.5 * rng.normal(size=shared.shape)
        return dict(zip((*BASELINE, *self.nodes), noise, strict=True))

    def simulate_columns(self, noise, interventions=None):
        columns = {name: noise[name] for name in BASELINE}
        for name, node in self.nodes.items():
            columns[name] = node.compute_values(columns, noise[name])
            if name in (interventions or {}):
                columns[name] = np.where(np.isnan(interventions[name]), columns[name], interventions[name])
        return columns

    def compute_effect(self, noise):
        """On the units with this `noise`."""

        def compute_mean(interventions):
            return self.nodes["y"].compute_mean(self.simulate_columns(noise, interventions)).mean()

        options, contrast = self.options, self.options.get("contrast") or (-0.5, 0.5)
        if "path" in options:
            worlds = [self.simulate_columns(noise, {"x": value}) for value in contrast]
            mediators = [{name: world[name] for name in options["mediators"]} for world in worlds]
            indices = [(0, 0), (1, 0)] if options["path"] == "direct" else [(1, 0), (1, 1)]
            means = [compute_mean({"x": contrast[own], **mediators[other]}) for own, other in indices]
        else:
            means = [compute_mean(dict(zip(options["cause"], values, strict=True))) for values in contrast]
        return means[1] / means[0] if options.get("scale") == "ratio" else means[1] - means[0]

    def solve_query(self, data, model=None, **options):
        data = pplci.Dataset(pd.DataFrame(data)) if isinstance(data, dict) else data
        return pplci.effect(data, outcome="y", model=model or self.graph, **self.options | options)


def draw_node(rng, parents, is_binary, is_nonlinear, slopes=None, product=None):
    """`slopes` overrides those of some parents, and a parent with the slope 0 has no other term."""
    slopes = {name: rng.choice([-1, 1]) * rng.uniform(0.3, 0.8) for name in parents} | (slopes or {})
    terms = [lambda columns: np.ones(len(columns["c1"])), *(lambda columns, key=name: columns[key] for name in parents)]
    coefficients = [0.0, *(slopes[name] for name in parents)]
    if is_nonlinear:
        curved = ["c1", *(name for name in parents if name in ("m", "l") and slopes[name])]
        for name, index in zip(curved, rng.integers(len(CURVES), size=len(curved)), strict=True):
            terms.append(lambda columns, key=name, curve=CURVES[index]: curve(columns[key]))
        for first, second in [("c1", "c2"), *([product] if product and slopes[product[1]] else [])]:
            terms.append(lambda columns, first=first, second=second: columns[first] * columns[second])
        extra_count = len(terms) - len(coefficients)
        coefficients += list(rng.choice([-1, 1], extra_count) * rng.uniform(0.2, 0.6, extra_count))
    return Node(tuple(parents), terms, np.array(coefficients), is_binary, is_nonlinear)


def draw_mediation_system(rng, path, is_nonlinear, binary="x", mediators=("m",), slopes=(None, None), **options):
    """`binary` lists the binary nodes. `slopes` may fix those of x on m, and of m on y."""
    to_mediator, to_outcome = ({} if slope is None else {name: slope} for name, slope in zip("xm", slopes, strict=True))
    nodes = {"x": draw_node(rng, BASELINE[:2], "x" in binary, is_nonlinear)}
    for index, name in enumerate(mediators):
        parents = (*BASELINE, *mediators[:index], "x")
        nodes[name] = draw_node(rng, parents, name in binary, is_nonlinear, to_mediator)
    nodes["y"] = draw_node(rng, (*BASELINE, *mediators, "x"), "y" in binary, is_nonlinear, to_outcome, ("x", "m"))
    contrast = (0, 1) if "x" in binary or is_nonlinear or len(binary) else None
    return System(nodes, {"cause": "x", "mediators": mediators, "path": path, "contrast": contrast} | options)


def draw_joint_system(rng, is_nonlinear, binary="ab", **options):
    """The first cause affects the second, and l, which confounds the second."""
    nodes = {"a": draw_node(rng, BASELINE[:2], "a" in binary, is_nonlinear)}
    nodes["l"] = draw_node(rng, (*BASELINE, "a"), "l" in binary, is_nonlinear)
    nodes["b"] = draw_node(rng, ("c1", "c2", "a", "l"), "b" in binary, is_nonlinear)
    nodes["y"] = draw_node(rng, (*BASELINE, "a", "l", "b"), "y" in binary, is_nonlinear, product=("a", "b"))
    return System(nodes, {"cause": ["a", "b"], "contrast": ((0, 0), (1, 1))} | options)
