"""Model-independent NumPy utilities for labels, classes, batches and sampling."""
