"""Numerical kernels that are independent of causal models.

An *R factor* is the triangular factor of the QR decomposition of a data matrix, stored transposed as `(column, row)`.
It has the same Gram matrix as the observations, however many there are. Column 0 represents the constant, and column
k + 1 variable k. Solving on R factors, never on Gram matrices, keeps ill-conditioned problems accurate.

A *replicate* is one of several datasets of the same shape that are solved together, such as resamples.
A *query* is one of a batch of small problems, such as regressions, that a single call solves.
"""
