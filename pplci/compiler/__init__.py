"""From a DAG of nodes and a sample to a PyMC model, to numerical derivatives, and to the g-formula."""
