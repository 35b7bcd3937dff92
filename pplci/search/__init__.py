"""Exact search over causal orders on the subset lattice, and over adjustment sets by branch and bound.

It works on costs and matrices, and knows no statistical model. `builder.build_lattice` is the entry point.
"""
