"""Ready-made encoders to put before a centroid layer."""
