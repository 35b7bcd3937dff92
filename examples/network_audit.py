"""Audit coverage on a Gaussian network that was fitted to real data.

Usage: python network_audit.py EDGES.csv NODES.csv

EDGES has the columns from, to and weight, and NODES has node and residual_sd. The networks ecoli70
and magic-niab are in the bnlearn repository (Scutari; bnlearn.com/bnrepository).
"""

import sys

import networkx as nx
import pandas as pd

import pplci

graph = pplci.Model.load(sys.argv[1]).graph
spread = pd.read_csv(sys.argv[2], index_col="node")["residual_sd"]
path = nx.dag_longest_path(graph, weight=None)
study = {
    "model": sys.argv[1],
    "sd": spread[list(graph)].tolist(),
    "n": 2000,
    "observational": 0.5,
    "targets": path,
    "pairs": [[path[0], path[-1]], [path[1], path[3]], [path[2], path[3]]],
    "settings": [
        {"label": "known graph", "assume": {"graph": True}, "methods": ["auto", "two-stage", "split", "lrt"]},
        {"label": "six tiers", "assume": {"tiers": 6}, "methods": ["auto", "two-stage", "learn-then-fit"]},
    ],
}
results = pplci.run_study(study)
print(results[["label", "cause", "outcome", "method", "coverage", "coverage_error", "width"]].round(3).to_string())
