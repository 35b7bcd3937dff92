"""Confidence sets and posteriors for causal effects when the graph is unknown or partly known."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, which keeps `pplci --help` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
