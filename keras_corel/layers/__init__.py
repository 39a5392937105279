"""The Keras layers and the decision rule that they share."""
