"""Estimator files, serving models and migrations."""
