"""Files, to and from tables, graphs and models."""
