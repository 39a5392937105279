"""Runs a model's encoder over samples, and keeps its centroids consistent with the data."""
