"""Conversion of tables, texts and images to arrays."""
