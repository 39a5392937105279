"""Pure functions that implement the equations, independent of layers and models."""
