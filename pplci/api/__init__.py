"""The public functions, one verb a module. Each validates its input, runs the layers below, and returns a result.

Each result is given picklable callables for what it computes on first use, so `pplci.results` runs nothing itself.
"""
