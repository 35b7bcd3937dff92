"""Causal graphs and what follows from them alone, without data.

`MixedGraph` holds named nodes and edges. `GraphMatrices` is its view as adjacency matrices, on which the algorithms
run. There a node is an index, and a set of nodes is a boolean mask.
"""
