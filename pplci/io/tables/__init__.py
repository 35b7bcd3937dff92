"""Read tables in one forward pass. `pipeline.py` describes the stages, and `formats` has a reader for each format."""
