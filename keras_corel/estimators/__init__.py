"""scikit-learn estimators: a Keras model, with preprocessing and labels of any type."""
