"""The `Similarity` interface: state variables, their estimation, and scoring."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_corel.class_statistics import ClassStatistics, Scatter
from keras_corel.ops.similarity import compute_squared_norm
from keras_corel.type_aliases import Tensor

State = dict[str, np.ndarray]
Variables = Mapping[str, keras.Variable]  # The same keys as `State`.
WeightedSamples = tuple[np.ndarray, np.ndarray, np.ndarray]  # Features, labels and weights.

DEFAULT_INVERSE_TEMPERATURE = 7.0
SIMILARITY_CLASSES: dict[str, type[Similarity]] = {}


class VariableSpec(NamedTuple):
    """One state array of a layer. If `per_class`, its first axis indexes the classes."""

    shape: tuple[int, ...]
    per_class: bool
    initial_value: float = 0.0


class Similarity(abc.ABC):
    """A similarity function. Subclasses define `name`, `compute_kernel` and `compare`.

    The layer stores the class means. To add state, override `get_variable_specs` and the
    `estimate_*` methods.
    """

    name: ClassVar[str]
    has_covariance: ClassVar[bool] = False
    # Whether it needs only class means, which a batch or a subsample can estimate.
    uses_only_means: ClassVar[bool] = True
    # Whether `engine/solver.py` computes the state, in place of the `estimate_*` methods.
    is_solved: ClassVar[bool] = False
    has_whitening: ClassVar[bool] = False  # Whether it overrides `estimate_whitening`.
    max_similarity: ClassVar[float] = 0.0  # The similarity of a sample to itself.
    seeds: keras.random.SeedGenerator | None = None

    def __init_subclass__(cls) -> None:
        SIMILARITY_CLASSES[cls.name] = cls

    def __init__(self, num_classes: int, centroids_per_class: int, covariance: str) -> None:
        self.num_classes = num_classes
        self.centroids_per_class = centroids_per_class
        self.covariance = covariance

    @abc.abstractmethod
    def compute_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        """Precompute a kernel and a bias from `points`, the `(k, width)` centroids.

        The `(width, k)` kernel is passed to `compare`, and the bias is added to its result.
        """

    @abc.abstractmethod
    def compare(self, state: Variables, samples: Tensor, kernel: Tensor, training: bool) -> Tensor:
        """The `(n, k)` similarities of `samples`, without the bias. Higher means closer."""

    def compute_stored_kernel(self, state: Variables, points: Tensor) -> tuple[Tensor, Tensor]:
        """`compute_kernel` for the layer's own centroids, rather than those of a training batch."""
        return self.compute_kernel(state, points)

    def compute_batch_kernel(
        self, state: Variables, points: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`compute_kernel` for the class means of `samples`, a training batch."""
        return self.compute_kernel(state, points)

    def score_in_distribution(
        self, state: Variables, samples: Tensor, similarities: Tensor
    ) -> Tensor:
        """In-distribution score of each sample, given its `similarities` to the classes."""
        return ops.max(similarities, axis=1)

    @property
    def inverse_temperature(self) -> float:
        """Default inverse temperature: a compromise between noisy data and many close classes."""
        return DEFAULT_INVERSE_TEMPERATURE

    def get_kernel_width(self, width: int) -> int:
        return width

    def get_variable_specs(self, width: int) -> dict[str, VariableSpec]:
        """Specs of the state other than the means, in saved order. A change needs a migration."""
        return {}

    @property
    def scatter(self) -> Scatter:
        """The form of second moment that the estimates need."""
        return "none"

    def get_values_per_score(self, width: int) -> int:
        """The number of intermediate values that `compare` allocates per score."""
        return 1

    def get_samples_per_class(self, width: int) -> int:
        """The number of samples per class that `fit_sub_centroids` needs."""
        return 0

    def whiten(self, state: State, points: np.ndarray) -> np.ndarray:
        """Whiten `points` for `project`. Valid after `estimate_whitening`."""
        return points

    def project(self, points: np.ndarray) -> np.ndarray:
        """Project whitened `points` so that similarity is `max_similarity - distance ** 2 / 2`."""
        return points

    def estimate_shared(self, statistics: ClassStatistics) -> State:
        """The state that all classes share."""
        return {}

    def estimate_whitening(self, state: State, sample: WeightedSamples) -> None:
        """Write shared state that needs samples. `state` already has the means and counts."""
        return None

    def fit_sub_centroids(self, state: State, sample: WeightedSamples) -> None:
        """Write the state that only `score_in_distribution` reads."""
        return None

    def clear_sub_centroids(self, state: State, classes: np.ndarray) -> None:
        """Clear the sub-centroids of `classes`, whose samples have changed."""
        return None

    def fit_added_offsets(
        self, state: State, sample: WeightedSamples, threshold: float | None
    ) -> None:
        """Fit in-distribution score offsets for the classes just added from `sample`."""
        return None

    def estimate_classes(
        self, state: State, statistics: ClassStatistics, classes: np.ndarray
    ) -> None:
        """Write the state of `classes`, whose means are already in `state`."""
        return None

    def rescale_new_classes(
        self, new: State, old: State, samples: np.ndarray, labels: np.ndarray
    ) -> None:
        """Rescale `new` classes, estimated from few `samples`, to be comparable to `old` ones."""
        return None

    def adjust_moved_classes(self, state: State, before: State, moved: np.ndarray) -> None:
        """Adjust classes whose means `moved`. `before` differs only in its means and counts."""
        return None

    def compute_squared_norms(self, state: Variables, samples: Tensor) -> Tensor:
        """Each sample's term in the sum of squares that `update_from_running_averages` takes."""
        return compute_squared_norm(samples)

    def update_from_running_averages(
        self, state: Variables, sums: Tensor, counts: Tensor, squares: Tensor
    ) -> None:
        """Update `state` from running averages of class sums, counts and the sum of squares."""
        return None
