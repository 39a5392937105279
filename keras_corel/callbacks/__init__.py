"""Keras callbacks and their helpers."""
