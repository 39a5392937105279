"""Type aliases that several modules share."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch
    from scipy import sparse

type Tensor = tf.Tensor | jax.Array | torch.Tensor | keras.KerasTensor | keras.Variable
type Dataset = tf.data.Dataset | torch.utils.data.DataLoader | keras.utils.PyDataset
type FilePath = str | os.PathLike[str]
type Label = str | int | float | bool
# What a public function accepts as `x` or `y`, before validation.
type InputData = (
    ArrayLike | sparse.sparray | Dataset | FilePath | Mapping[str, ArrayLike] | Sequence[object]
)
# An array, or a dict, list or tuple of arrays. Only the model determines which, at run time.
type ArrayTree = Any
# A Keras or JSON configuration, whose values have mixed types.
type Config = dict[str, Any]
