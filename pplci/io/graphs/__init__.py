"""One module for each graph format, which it parses into a `MixedGraph`.

`formats.py` selects the parser for a text, and `conversion.py` accepts whatever else a user may pass as a graph.
"""
