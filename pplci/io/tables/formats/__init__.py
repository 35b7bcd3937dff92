"""One reader for each data format. A new format is one module here, and one line in `READERS` of `registry.py`."""
