"""Simulation: studies of the methods, and plans for the next experiment."""
