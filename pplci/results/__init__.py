"""The result types that the public functions return.

A result holds values, and describes itself with blocks that `pplci.report` renders. It never runs a method: whatever it
computes on first use, it computes with a picklable callable that `pplci.api` gave it.
"""
