"""What the audits take from the command line: a number of replications, and words that select cells."""

import sys


def get_replication_count(default):
    return next((int(word) for word in sys.argv[1:] if word.isdecimal()), default)


def select_names(names):
    """The `names` that contain any of the words, or all if there is no word."""
    words = [word for word in sys.argv[1:] if not word.isdecimal()]
    return [name for name in names if not words or any(word in name for word in words)]
