"""Evidence on the causal structure: which orders and adjustment sets remain plausible, and which experiments exist.

Each kind of evidence implements `evidence.StructureEvidence`, and so works with every regression estimator.
"""
