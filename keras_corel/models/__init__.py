"""Models with a custom training step, and model cloning."""
