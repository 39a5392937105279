"""The keras-tuner search."""
