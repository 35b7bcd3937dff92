"""What the user declares: a graph or constraints on one, nodes, priors and estimands, and the files that hold them."""
