"""Learning from unlabelled samples."""
