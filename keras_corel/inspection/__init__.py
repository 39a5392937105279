"""Read-only queries on a trained model."""
