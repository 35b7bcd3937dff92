"""Profile-likelihood confidence sets and maximum-likelihood fits. `inference` is the entry point."""
