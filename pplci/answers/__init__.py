"""What methods and estimators return: confidence sets for a batch of replicates and pairs, and their diagnostics."""
