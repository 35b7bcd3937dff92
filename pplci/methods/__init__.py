"""The methods. Each joins a set of structures to an estimator, and declares its requirements, assumptions and cost."""
