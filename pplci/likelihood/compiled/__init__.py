"""The likelihood of any `pm.Model`, with its random effects integrated out. These modules load PyMC."""
