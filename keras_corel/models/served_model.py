"""The model class that `serving_model` returns."""

import json
import os
from typing import Any

import keras
import numpy as np

from keras_corel.backend import execution
from keras_corel.backend.precision import takes_float64, use_full_precision
from keras_corel.data.batches import is_array, reorder_columns
from keras_corel.engine.introspection import iterate_layers
from keras_corel.layers.centroid_layer import CentroidLayer
from keras_corel.layers.table_columns import Shift
from keras_corel.type_aliases import ArrayTree, FilePath, InputData

_BATCH_SIZE = 1024


@keras.saving.register_keras_serializable("keras_corel")
class ServedModel(keras.Model):
    """An inference-only Functional model that preserves float64 input and exports class names."""

    def __init__(self, *args: object, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: ArrayTree, training: bool | None = None, **kwargs: Any) -> ArrayTree:
        # `export` omits `training`, which Keras's image augmentation layers default to True.
        with use_full_precision(self):
            return super().__call__(inputs, training=False, **kwargs)

    def predict(
        self, x: InputData, batch_size: int | None = None, *args: object, **kwargs: Any
    ) -> ArrayTree:
        x = reorder_columns(x, self._get_centroid_layers()[0].column_names)
        if not (takes_float64(self) and is_array(x)):
            with use_full_precision(self):
                return super().predict(x, batch_size, *args, **kwargs)
        if any(args[1:]) or kwargs.get("steps") or kwargs.get("callbacks"):
            raise ValueError(
                "A model with float64 input bypasses Keras's prediction loop for arrays. Received "
                "`steps` or `callbacks`: omit them."
            )
        samples = np.asarray(x)  # Batched here, because Keras would cast them to float32.
        batch_size = batch_size or _BATCH_SIZE
        starts = range(0, len(samples), batch_size)
        outputs = [self.predict_on_batch(samples[start : start + batch_size]) for start in starts]
        return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *outputs)

    def predict_on_batch(self, x: ArrayTree) -> ArrayTree:
        x = reorder_columns(x, self._get_centroid_layers()[0].column_names)
        if takes_float64(self) and is_array(x):
            x = np.asarray(x, "float64")
            if keras.backend.backend() == "torch":  # Keras casts even one batch to float32.
                return execution.compile_function(self, self)(x)
        with use_full_precision(self):
            return super().predict_on_batch(x)

    def export(
        self, filepath: FilePath, format: str = "tf_saved_model", *args: object, **kwargs: Any
    ) -> None:
        """Export as Keras does, and write the class and column names to a `names.json` file."""
        shift_layers = [layer for layer in self.layers if isinstance(layer, Shift)]
        try:
            for layer in shift_layers:
                layer.use_integer_arithmetic = format == "litert"
            with use_full_precision(self):
                super().export(filepath, format, *args, **kwargs)
        finally:
            for layer in shift_layers:
                layer.use_integer_arithmetic = False
        self._write_names(os.fspath(filepath), is_directory=format == "tf_saved_model")

    def _write_names(self, path: str, is_directory: bool) -> None:
        import tensorflow as tf  # `gfile` supports the same remote paths as Keras, such as gs://.

        layers = self._get_centroid_layers()
        names = {x.name: x.class_names or list(map(str, range(x.num_classes))) for x in layers}
        content = {
            "class_names": names if len(layers) > 1 else names[layers[0].name],
            "column_names": layers[0].column_names,
        }
        names_path = tf.io.gfile.join(path, "names.json") if is_directory else f"{path}.names.json"
        with tf.io.gfile.GFile(names_path, "w") as file:
            file.write(json.dumps(content, indent=1))

    def _get_centroid_layers(self) -> list[CentroidLayer]:
        if "_corel_layers" not in vars(self):  # Cached: the search is slower than one prediction.
            layers = [layer for layer in iterate_layers(self) if isinstance(layer, CentroidLayer)]
            self._corel_layers = lambda: layers  # Keras does not track or save a closure.
        return self._corel_layers()


def prepend_layer(
    inputs: ArrayTree, first_layer: keras.Layer, model: keras.Sequential
) -> ServedModel:
    """Return a model that applies `first_layer`, then the shared layers of `model`."""
    outputs = first_layer(inputs)
    for layer in model.layers:
        outputs = layer(outputs)
    return ServedModel(inputs, outputs)
