"""`Dataset`, the user's `Sample`: reading it from frames and files, selecting from it, and pickling it."""
