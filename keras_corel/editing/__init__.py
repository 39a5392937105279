"""Operations that change the classes or the centroids of a trained model."""
