__version__ = "0.2.0"

RESULT_FORMAT = 1
"""Written into every JSON result."""
