"""Backend-specific compilation, differentiation and collective operations."""

import contextlib
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops, tree

from keras_corel.backend.precision import takes_float64, use_full_precision
from keras_corel.type_aliases import ArrayTree, Tensor

type BatchFunction = Callable[[ArrayTree], ArrayTree]


def compile_function(function: BatchFunction, model: keras.Model) -> BatchFunction:
    """Compile `function` for NumPy input and output. Each call reads the weights of `model`."""
    backend = keras.backend.backend()
    if backend == "torch" or model_runs_eagerly(model):
        compiled = _wrap_eager(function)
    elif backend == "jax":
        compiled = _compile_for_jax(function, model)
    else:
        compiled = _compile_for_tensorflow(function)
    return _wrap_with_precision(compiled, model)


def _wrap_with_precision(function: BatchFunction, model: keras.Model) -> BatchFunction:
    """Run `function` in full precision, with float64 input only if `model` accepts it."""

    def downcast_array(array: np.ndarray) -> np.ndarray:
        return array.astype("float32") if array.dtype == "float64" else array

    keeps_float64 = takes_float64(model)

    def run_batch(batch: ArrayTree) -> ArrayTree:
        with use_full_precision(model):
            return function(batch if keeps_float64 else tree.map_structure(downcast_array, batch))

    return run_batch


def _wrap_eager(function: BatchFunction) -> BatchFunction:
    if keras.backend.backend() == "torch":
        import torch

        function = torch.no_grad()(function)
    return lambda batch: tree.map_structure(ops.convert_to_numpy, function(_to_tensors(batch)))


def model_runs_eagerly(model: keras.Model) -> bool:
    return bool(model.compiled and model.run_eagerly)


def _to_tensors(batch: ArrayTree) -> ArrayTree:
    # On torch, Keras casts float64 to float32 unless the dtype is explicit.
    return tree.map_structure(
        lambda x: ops.convert_to_tensor(x, "float64" if x.dtype == "float64" else None), batch
    )


def _compile_for_tensorflow(function: BatchFunction) -> BatchFunction:
    import tensorflow as tf

    graph_cache: dict[object, tuple[list[tf.TensorSpec], Callable[..., ArrayTree]]] = {}
    is_compatible = tf.TensorSpec.is_compatible_with

    def run_batch(batch: ArrayTree) -> ArrayTree:
        paths, arrays = zip(*tree.flatten_with_path(batch), strict=True)
        tensors = tuple(map(tf.constant, arrays))
        key = (paths, tuple((x.shape.rank, x.dtype) for x in tensors))
        specs, graph = graph_cache.get(key, ([], None))
        if graph is None or not all(map(is_compatible, specs, tensors, strict=True)):
            # The batch dimension is dynamic, as is any dimension that has varied between calls.
            shapes = [tf.TensorShape((None, *x.shape[1:])) for x in tensors]
            for index, spec in enumerate(specs):
                shapes[index] = spec.shape.most_specific_compatible_shape(shapes[index])
            specs = [
                tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, tensors, strict=True)
            ]
            # Flatten the arguments, because TensorFlow is slow to match nested ones on each call.
            structure = tree.map_structure(lambda _: 0, batch)
            graph = tf.function(
                lambda *x: function(tree.pack_sequence_as(structure, x)), autograph=False
            ).get_concrete_function(*specs)
            graph_cache[key] = specs, graph
        return tree.map_structure(np.asarray, graph(*tensors))

    return run_batch


def _compile_for_jax(function: BatchFunction, model: keras.Model) -> BatchFunction:
    import jax

    variables = model.variables
    compiled_sizes: set[int] = set()

    @jax.jit
    def run_stateless(values: list[Tensor], batch: ArrayTree) -> ArrayTree:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(batch)

    def run_batch(batch: ArrayTree) -> ArrayTree:
        # Each new shape recompiles, so pad the batch to a compiled size or a power of two.
        batch_size = len(tree.flatten(batch)[0])
        usable_sizes = [size for size in compiled_sizes if batch_size <= size <= 4 * batch_size]
        padded_size = min(usable_sizes, default=1 << (batch_size - 1).bit_length())
        compiled_sizes.add(padded_size)
        if padded_size != batch_size:
            batch = tree.map_structure(lambda x: x[np.arange(padded_size) % batch_size], batch)
        values = [variable.value for variable in variables]
        if get_process_count() > 1:  # Each process runs its shard on its local replica.
            values = [value.addressable_data(0) for value in values]
        outputs = run_stateless(values, batch)
        return tree.map_structure(lambda x: np.asarray(x)[:batch_size], outputs)

    return run_batch


def make_gradient_function(
    loss: BatchFunction, model: keras.Model, variables: Sequence[keras.Variable]
) -> Callable[[ArrayTree], list[np.ndarray]]:
    """Return a side-effect-free function from a batch to the gradients of `loss(batch)`."""
    backend = keras.backend.backend()

    def compute_loss(values: Sequence[Tensor], state: Sequence[Tensor], batch: ArrayTree) -> Tensor:
        mapping = [*zip(model.variables, state, strict=True), *zip(variables, values, strict=True)]
        with keras.StatelessScope(mapping):
            return loss(batch)

    def compute_torch_gradients(
        values: Sequence[Tensor], state: Sequence[Tensor], batch: ArrayTree
    ) -> Sequence[Tensor | None]:
        import torch

        values = [value.detach().requires_grad_() for value in values]
        with torch.random.fork_rng():  # Dropout would advance the generator that training uses.
            loss_value = compute_loss(values, state, batch)
        if not loss_value.requires_grad:
            return []
        return torch.autograd.grad(loss_value, values, allow_unused=True)

    def compute_tensorflow_gradients(
        values: Sequence[Tensor], state: Sequence[Tensor], batch: ArrayTree
    ) -> Sequence[Tensor | None]:
        import tensorflow as tf

        values = [tf.convert_to_tensor(value) for value in values]
        state = [tf.convert_to_tensor(value) for value in state]
        with tf.GradientTape() as tape:
            tape.watch(values)
            loss_value = compute_loss(values, state, batch)
        gradients = tape.gradient(loss_value, values)
        return [None if g is None else tf.convert_to_tensor(g) for g in gradients]

    differentiate = compute_torch_gradients if backend == "torch" else compute_tensorflow_gradients
    if backend == "jax":
        import jax

        differentiate = jax.jit(jax.grad(compute_loss))
    elif backend == "tensorflow" and not model_runs_eagerly(model):
        import tensorflow as tf

        differentiate = tf.function(compute_tensorflow_gradients, autograph=False)

    def compute_gradients(batch: ArrayTree) -> list[np.ndarray]:
        values = [variable.value for variable in variables]
        state = [variable.value for variable in model.variables]
        gradients = differentiate(values, state, _to_tensors(batch)) if values else []
        return [ops.convert_to_numpy(gradient) for gradient in gradients if gradient is not None]

    return _wrap_with_precision(compute_gradients, model)


def get_process_count() -> int:
    """Return the number of processes in distributed training, or 1."""
    if keras.backend.backend() == "torch":
        from torch import distributed

        is_distributed = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if is_distributed else 1
    if keras.backend.backend() != "jax" or keras.distribution.distribution() is None:
        return 1
    import jax

    return jax.process_count()


def sum_over_processes(values: np.ndarray) -> np.ndarray:
    return values if get_process_count() == 1 else _all_gather(values).sum(axis=0)


def concatenate_over_processes(values: np.ndarray) -> np.ndarray:
    """Concatenate the `values` of all processes along axis 0."""
    if get_process_count() == 1:
        return values
    counts = _all_gather(np.array([len(values)]))[:, 0]
    padded = np.zeros((counts.max(), *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    shards = _all_gather(padded)
    return np.concatenate([shard[:count] for shard, count in zip(shards, counts, strict=True)])


def _all_gather(values: np.ndarray) -> np.ndarray:
    if keras.backend.backend() == "torch":
        from torch import distributed

        shards = [np.empty(0)] * get_process_count()
        distributed.all_gather_object(shards, values)
        return np.stack(shards)
    from jax.experimental import multihost_utils

    # JAX would cast float64 to float32, so send the bit patterns.
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(values).view("uint32"))
    return np.asarray(gathered).view(values.dtype)


def is_batch_sharded() -> bool:
    """Return whether the current tf.distribute strategy shards batches across replicas."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync > 1


def get_device_scope(model: keras.Model) -> contextlib.AbstractContextManager[object]:
    """Return the distribution scope in which to create variables for `model`."""
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return model.distribute_strategy.scope() if is_tensorflow else contextlib.nullcontext()
