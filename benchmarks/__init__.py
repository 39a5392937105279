"""Benchmarks of keras_corel against its peers. Run each with `python -m benchmarks.NAME`."""
