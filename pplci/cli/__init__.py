"""The command line. It parses arguments and prints; the work is the library's."""

from pplci.cli.entry import console, main

__all__ = ["console", "main"]
