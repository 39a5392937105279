"""Differences between the Keras backends, and access to the running Keras call."""
