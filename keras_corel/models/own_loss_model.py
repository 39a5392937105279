"""The base class of models that compute their training loss."""

import keras
from keras import ops

from keras_corel.type_aliases import Config, Tensor


class OwnLossModel(keras.Model):
    """A wrapper model that overrides `compile` and `compute_loss`."""

    def compile_from_config(self, config: Config) -> None:
        # Keras does not compile a loaded model whose class overrides `compile`.
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def compute_total_loss(self, losses: Tensor, sample_weight: Tensor | None) -> Tensor:
        """Return the mean of the weighted per-sample `losses`, plus the regularization losses."""
        if sample_weight is not None:
            losses = losses * ops.cast(ops.reshape(sample_weight, (-1,)), "float32")
        return ops.mean(losses) + sum(ops.sum(ops.cast(term, "float32")) for term in self.losses)


def build_from_serialized(config: Config) -> keras.Model:
    """Deserialize and build a nested model. Keras would defer the build until loading ends."""
    model = keras.saving.deserialize_keras_object(config)
    if not model.built:
        model.build_from_config(config["build_config"])
    return model
