"""Class names are preserved for every label format and dataset type."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import keras_corel as kc
from tests.helpers import compute_outputs, fit_model, make_blobs, make_model

X, Y = make_blobs(200, 4)
CLASS_NAMES = np.array(["m", "z", "c", "a"])
COLOURS = {"one": (250, 0, 0), "two": (0, 250, 0), "zero": (0, 0, 250), "half": (250, 250, 0)}


def make_extended_model():
    model = make_model(class_names=CLASS_NAMES[:3], hidden=(32,))
    fit_model(model, X[Y < 3], Y[Y < 3])
    return kc.add_classes(model, X[Y == 3][:5], ["a"] * 5)


@pytest.mark.many_traces
def test_retraining_with_named_labels_preserves_class_names():
    model = make_extended_model()
    for labels in (
        CLASS_NAMES[Y],
        CLASS_NAMES[Y].tolist(),
        pd.Series(CLASS_NAMES[Y], dtype="category"),
    ):
        np.testing.assert_array_equal(kc.class_numbers(model, labels), Y)
    for callback in (kc.CentroidUpdate(), kc.CentroidUpdate(X, CLASS_NAMES[Y])):
        model.fit(X, kc.class_numbers(model, CLASS_NAMES[Y]), callbacks=[callback], verbose=0)
        assert (kc.answer(model, X).label == CLASS_NAMES[Y]).mean() > 0.95


@pytest.mark.parametrize(
    "callback_data",
    [None, (), (X, CLASS_NAMES[Y])],
    ids=["no callback", "callback", "callback with names"],
)
def test_labels_indexed_in_sorted_order_raise(callback_data):
    model, sorted_indices = make_extended_model(), np.unique(CLASS_NAMES[Y], return_inverse=True)[1]
    initial_weights = model.get_weights()
    callbacks = [] if callback_data is None else [kc.CentroidUpdate(*callback_data)]
    with pytest.raises(ValueError, match="class_numbers"):
        model.fit(X, sorted_indices, callbacks=callbacks, verbose=0)
    np.testing.assert_equal(model.get_weights(), initial_weights)


@pytest.mark.one_backend
def test_string_labels_passed_to_fit_raise_and_suggest_class_numbers():
    dataset = tf.data.Dataset.from_tensors((X, CLASS_NAMES[Y].tolist()))
    with pytest.raises(ValueError, match="class_numbers"):
        fit_model(make_extended_model(), dataset, None, shuffle=False)


@pytest.mark.many_traces
def test_integer_class_names_are_mapped_unless_ambiguous():
    assert kc.class_numbers(make_model(class_names=[30, 10, 20]), [10, 30]).tolist() == [1, 0]
    with pytest.raises(ValueError, match="could be class numbers"):
        kc.class_numbers(make_model(class_names=[2, 0, 1]), [0, 1])


def make_directory_dataset(directory, *names, **dataset_options):
    for name in names:
        (directory / name).mkdir(parents=True)
        for index in range(6):
            Image.new("RGB", (2, 2), tuple(channel + index for channel in COLOURS[name])).save(
                directory / name / f"{index}.png"
            )
    return keras.utils.image_dataset_from_directory(
        directory, image_size=(2, 2), verbose=0, **dataset_options
    )


def train_colour_model(directory, **layer_options):
    model_layers = [keras.Input((2, 2, 3)), keras.layers.Flatten(), keras.layers.Dense(24)]
    model = keras.Sequential(
        [*model_layers, kc.CentroidLayer(3, **layer_options), kc.NearestCentroid()]
    )
    model.compile("adam", kc.CorelLoss())
    dataset = make_directory_dataset(directory / "all", "one", "two", "zero")
    model.fit(dataset, shuffle=False, callbacks=[kc.CentroidUpdate()], verbose=0)
    return model


@pytest.mark.parametrize("label_mode", ["int", "categorical"])
def test_directory_classes_are_matched_by_name(tmp_path, label_mode):
    model = train_colour_model(tmp_path, class_names=["one", "two", "zero"])
    dataset = make_directory_dataset(tmp_path / "more", "zero", label_mode=label_mode)
    kc.add_examples(model, dataset)
    kc.add_examples(model, dataset.cache().prefetch(1))
    assert model.layers[-2].counts.numpy().tolist() == [6, 6, 18]
    kc.add_examples(model, dataset.map(lambda x, y: (x + 1, y), num_parallel_calls=2))
    mapped_dataset = dataset.map(lambda x, y: (x, y * 1))
    with pytest.raises(ValueError, match="dataset.class_names = "):
        kc.add_examples(model, mapped_dataset)
    mapped_dataset.class_names = ["zero"]
    kc.add_examples(model, mapped_dataset)
    assert model.layers[-2].counts.numpy().tolist() == [6, 6, 30]
    unknown_class_dataset = make_directory_dataset(
        tmp_path / "other", "half", label_mode=label_mode
    )
    for ambiguous_dataset in (
        unknown_class_dataset,
        make_directory_dataset(tmp_path / "one", "one", label_mode=label_mode).concatenate(dataset),
    ):
        with pytest.raises(ValueError, match=r"dataset\.class_names = .*add_classes"):
            kc.add_examples(model, ambiguous_dataset)


def test_different_class_order_raises_where_keras_matches_by_index(tmp_path):
    model = train_colour_model(tmp_path, class_names=["one", "two", "zero"])
    class_order = ["zero", "one", "two"]
    dataset = make_directory_dataset(tmp_path / "a", *class_order, class_names=class_order)
    matching_dataset = make_directory_dataset(tmp_path / "b", *class_order)
    for call in (
        lambda: model.fit(dataset, shuffle=False, callbacks=[kc.CentroidUpdate()]),
        lambda: model.fit(dataset, shuffle=False),
        lambda: model.fit(matching_dataset, shuffle=False, validation_data=dataset),
        lambda: model.evaluate(dataset),
    ):
        with pytest.raises(ValueError, match="names would be swapped"):
            call()
    kc.update_centroids(model, dataset)
    assert kc.answer(model, np.full((1, 2, 2, 3), COLOURS["zero"])).label == "zero"


def test_layer_takes_class_names_from_directory_datasets(tmp_path):
    model, dataset = train_colour_model(tmp_path), make_directory_dataset(tmp_path / "new", "half")
    extended_model = kc.add_classes(model, dataset)
    assert extended_model.layers[-2].class_names == ["one", "two", "zero", "half"]
    assert set(kc.answer(extended_model, dataset).label) == {"half"}
    with pytest.raises(ValueError, match="names would be swapped"):
        extended_model.fit(make_directory_dataset(tmp_path / "four", *COLOURS), shuffle=False)
    assert kc.add_classes(model, np.ones((2, 2, 2, 3))).layers[-2].class_names[3] == "3"


def test_directory_dataset_only_adds_classes_to_a_model_without_names(tmp_path):
    model_layers = [keras.Input((2, 2, 3)), keras.layers.Flatten(), kc.CentroidLayer(3)]
    model, dataset = keras.Sequential(model_layers), make_directory_dataset(tmp_path, "half")
    kc.update_centroids(model, np.ones((3, 2, 2, 1)) * np.eye(3)[:, None, None], [0, 1, 2])
    assert set(kc.answer(kc.add_classes(model, dataset), dataset).label) == {3}
    with pytest.raises(ValueError, match="no names to match"):
        kc.add_examples(model, dataset)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Requires the torch backend.")
def test_torch_subset_preserves_class_names():
    import torch
    from torch.utils.data import DataLoader, Subset, TensorDataset

    model, dataset = make_extended_model(), TensorDataset(torch.tensor(X), torch.tensor(3 - Y))
    dataset.classes = CLASS_NAMES[::-1].tolist()
    kc.update_centroids(model, DataLoader(Subset(dataset, range(100)), 50))
    assert (kc.answer(model, X).label == CLASS_NAMES[Y]).mean() > 0.95


def test_dataset_with_string_labels_is_accepted():
    model = make_extended_model()
    dataset = tf.data.Dataset.from_tensor_slices((X, CLASS_NAMES[Y].tolist())).batch(64)
    kc.update_centroids(model, dataset)
    assert (compute_outputs(model, X).argmax(1) == Y).mean() > 0.95


@pytest.mark.parametrize(
    "labels", [CLASS_NAMES, np.array([7, 30, 2, -1])], ids=["strings", "integers"]
)
def test_every_function_accepts_an_estimator_and_uses_its_labels(labels):
    table, y = pd.DataFrame(X, columns=list("uvwxyz")), labels[Y]
    base_estimator = kc.CorelClassifier(epochs=3, random_state=0).fit(table[Y < 3], y[Y < 3])
    model = kc.add_classes(base_estimator, table[Y == 3][:5], y[Y == 3][:5])
    assert (len(base_estimator.classes_), model.classes_.tolist()) == (3, sorted(labels))
    predicted = model.predict(table)
    assert (predicted == y).mean() > 0.95
    np.testing.assert_array_equal(kc.top_k(model, table, 2)[0][:, 0], predicted)
    np.testing.assert_array_equal(kc.answer(model, table).label, predicted)
    served_labels = compute_outputs(kc.serving_model(model), X)
    np.testing.assert_array_equal(served_labels, kc.class_numbers(model, predicted))
    assert set(y[kc.typical_rows(model, table, y, labels[3])]) == {labels[3]}
    assert kc.suspect_rows(model, table, y[[1, *range(1, 200)]], k=1) == 0
    np.testing.assert_array_equal(kc.representations(model, table), model.transform(table))
    kc.update_centroids(model, table, y)
    assert kc.calibrate(model, table, y).threshold == model.threshold_
    assert kc.discover_classes(model, table) == []
    kc.add_examples(model, table[:1], y[:1])
    assert model.model_.layers[-2].counts.numpy()[kc.class_numbers(model, y[:1])] == 51
    np.testing.assert_equal(kc.answer(model, table[list("zyxwvu")]), kc.answer(model, table))
    kc.remove_class(model, labels[0])
    assert labels[0] not in model.predict(table)


@pytest.mark.many_traces
def test_self_train_accepts_an_estimator():
    model = kc.CorelClassifier(epochs=1, random_state=0).fit(X[:8], CLASS_NAMES[Y[:8]])
    result = kc.self_train(model, X[:8], CLASS_NAMES[Y[:8]], X[8:], epochs=1, verbose=0)
    assert (result.labels == CLASS_NAMES[Y[8:]]).mean() > 0.95
    assert model.model_.layers[-2].counts.numpy().min() > 5


@pytest.mark.many_traces
@pytest.mark.parametrize(
    "labels", [CLASS_NAMES.astype(object), np.arange(4)], ids=["strings", "integers"]
)
def test_minus_one_means_unlabelled_in_every_method(labels):
    y = labels[Y]
    model = kc.SemiSupervisedCorelClassifier(epochs=3, random_state=0).fit(X[Y < 3], y[Y < 3])
    y[np.arange(200) % 8 >= 4] = -1
    model.add_classes(X, y.tolist()).calibrate(X, y)
    assert model.classes_.tolist() == sorted(labels)
    assert sorted(model.model_.layers[-2].counts.numpy()) == [25, 75, 75, 75]
    assert model.score(X, y) == (model.predict(X) == y)[y != -1].mean() > 0.95
    assert (y[kc.suspect_rows(model, X, y, k=200)] != -1).all()
    np.testing.assert_array_equal(kc.class_numbers(model, y) == -1, y == -1)
