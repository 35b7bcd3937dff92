"""Regression tests: results of the public API, compared with those recorded from release 0.2."""
