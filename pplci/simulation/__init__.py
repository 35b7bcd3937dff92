"""Simulation from systems with known parameters, and their true effects."""
