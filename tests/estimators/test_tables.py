"""`CorelClassifier` on raw tables: column types, missing values, scales and sparse matrices."""

import io
import pickle

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

import keras_corel as kc
from keras_corel.preprocessing.table import TablePreprocessor
from tests.helpers import compute_outputs, make_blobs

one_backend, many_traces = pytest.mark.one_backend, pytest.mark.many_traces


def make_network_classifier(**parameters):
    return kc.CorelClassifier(**{"epochs": 12, "random_state": 0, **parameters})


def make_orders_table(count, seed=0):
    """A table in which each class is determined by a column of a different type."""
    rng = np.random.default_rng(seed)
    y = rng.choice(["plain", "red", "code", "gift", "weekend", "unpriced", "urgent"], count)
    days = rng.integers(0, 50, count) * 7 + np.where(y == "weekend", 5, rng.integers(0, 5, count))
    notes = np.where(y == "urgent", "please hurry", "thank you")
    table = {
        "colour": np.where(y == "red", "red", rng.choice(["blue", "green", None], count)),
        "price": np.where(y == "unpriced", np.nan, rng.normal(50, 10, count)),
        "shop": pd.Categorical(np.where(y == "code", 20, rng.choice([10, 30], count))),
        "gift": y == "gift",
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
        "items": pd.array(rng.choice([1, 2, None], count), "Int64"),
        "note": [f"{note} {rng.integers(10**4)}" for note in notes],
    }
    return pd.DataFrame(table, index=rng.permutation(count)), y


def to_polars(table):
    columns = {name: table[name].astype(object).where(table[name].notna(), None) for name in table}
    frame = pl.DataFrame({name: column.tolist() for name, column in columns.items()})
    return frame.with_columns(pl.col("shop").cast(pl.String).cast(pl.Categorical))


@pytest.fixture(scope="module")
def model():
    return kc.CorelClassifier(random_state=0).fit(*make_orders_table(700))


@many_traces
@pytest.mark.xdist_group("orders")
class TestMixedColumnTypes:
    table, y = make_orders_table(300, seed=1)

    def test_every_column_type_is_learned(self, model):
        assert model.score(self.table, self.y) > 0.97

    def test_table_formats_give_equal_probabilities(self, model):
        table = self.table
        expected = model.predict_proba(table)
        for x in (
            table[table.columns[::-1]],
            to_polars(table)[table.columns[::-1].tolist()],
            table.assign(
                day=table["day"].dt.strftime("%Y-%m-%d"),
                shop=table["shop"].astype(float),
                colour=table["colour"].astype("category"),
            ),
            pd.DataFrame(table.to_dict("records")),
            table.to_numpy(),
        ):
            np.testing.assert_allclose(model.predict_proba(x), expected, atol=1e-5)

    def test_single_records_match_batch(self, model):
        records = self.table[:12].to_dict("records")
        actual = np.concatenate([model.predict_proba(pd.DataFrame([x])) for x in records])
        np.testing.assert_allclose(actual, model.predict_proba(self.table)[:12], atol=1e-4)

    def test_unpickled_model_ignores_transform_output_setting(self, model):
        with sklearn.config_context(transform_output="pandas"):
            actual = pickle.loads(pickle.dumps(model)).predict_proba(self.table)
        np.testing.assert_allclose(actual, model.predict_proba(self.table), atol=1e-5)

    def test_served_model_matches_estimator(self, model):
        served = compute_outputs(kc.serving_model(model), model.preprocess(self.table))
        np.testing.assert_array_equal(served, kc.class_numbers(model, model.predict(self.table)))

    def test_unseen_category_keeps_accuracy(self, model):
        mask = self.y != "red"
        assert model.score(self.table[mask].assign(colour="purple"), self.y[mask]) > 0.95

    def test_later_dates_keep_accuracy(self, model):
        mask = self.y != "red"
        table = self.table.assign(day=self.table["day"] + pd.Timedelta(weeks=520))
        assert model.score(table[mask], self.y[mask]) > 0.95

    def test_all_missing_column_keeps_accuracy(self, model):
        mask = ~np.isin(self.y, ["red", "gift"])
        assert model.score(self.table[mask].assign(gift=None), self.y[mask]) > 0.9

    def test_unparsable_values_are_named(self, model):
        table = self.table[:5]
        with pytest.raises(ValueError, match="column 'price'.*'dear'"):
            model.predict(table.assign(price="dear"))
        with pytest.raises(ValueError, match="column 'day' .*'soon'"):
            model.predict(table.assign(day=["2024-01-01", "N/A", "soon", None, "2024-01-02"]))

    def test_missing_column_is_named(self, model):
        with pytest.raises(ValueError, match="missing:\n- note"):
            model.predict(self.table.drop(columns="note"))


@many_traces
@pytest.mark.usefixtures("few_features")
def test_polars_input_is_fitted_and_edited():
    table, y = make_orders_table(200)
    mask, table = pl.Series(y != "gift"), to_polars(table)
    model = kc.CorelClassifier(random_state=0).fit(table.filter(mask), pl.Series(y).filter(mask))
    model.add_classes(table[:40], y[:40])
    assert model.score(table, y) > 0.85


@many_traces
@pytest.mark.usefixtures("few_features")
def test_column_without_training_values_is_ignored():
    x, y = make_blobs(200, spread=2)
    x_test = np.r_[x, np.random.default_rng(0).normal(size=(50, 6)) * 20]
    expected = make_network_classifier(epochs=3).fit(x, y).answer(x_test)
    model = make_network_classifier(epochs=3).fit(np.c_[x, np.full(200, np.nan)], y)
    actual = model.answer(np.c_[x_test, np.ones(250)])
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
    np.testing.assert_array_equal(actual.known, expected.known)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_small_relative_change_of_constant_column_changes_little():
    x, y = make_blobs(200, spread=2)
    model = make_network_classifier(epochs=3).fit(np.c_[np.full(200, 1.73e12), x], y)
    expected, actual = (model.answer(np.c_[np.full(200, t), x]) for t in (1.73e12, 1.74e12))
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.01)
    assert np.mean(actual.known == expected.known) > 0.98


def make_constant_column_samples(value, seed):
    x, y = make_blobs(150, seed=seed)
    return np.c_[x, np.full(150, value)], y


@many_traces
@pytest.mark.xdist_group("constant_column")
class TestConstantColumn:
    """The column is 1 in training, and only its value 2 distinguishes the new class."""

    @pytest.fixture(scope="class", params=[None, 12], ids=["kernel", "network"])
    def model(self, request):
        model = kc.CorelClassifier(epochs=request.param, random_state=0)
        return model.fit(*make_constant_column_samples(1, seed=0))

    def test_new_value_is_rejected(self, model):
        assert model.is_known(make_constant_column_samples(1, seed=1)[0]).mean() > 0.85
        assert model.is_known(make_constant_column_samples(2, seed=1)[0]).mean() < 0.05

    def test_new_value_is_learned_as_added_class(self, model):
        extended = kc.add_classes(model, make_constant_column_samples(2, seed=2)[0][:15], [3] * 15)
        assert extended.score(*make_constant_column_samples(1, seed=1)) > 0.95
        assert extended.score(make_constant_column_samples(2, seed=1)[0], [3] * 150) > 0.95


@many_traces
@pytest.mark.parametrize("scale", [1e20, 1e-7])
@pytest.mark.usefixtures("few_features")
def test_extreme_scale_is_learned(scale):
    x, y = make_blobs()
    assert make_network_classifier(epochs=3).fit(x * scale, y).score(x * scale, y) > 0.95


@pytest.mark.usefixtures("few_features")
def test_float64_precision_is_kept_in_keras_model(tmp_path):
    x, y = make_blobs(200, 2, 1)
    timestamps = x.astype("float64") + 1.8e9
    model = make_network_classifier().fit(timestamps, y)
    assert model.score(timestamps, y) > 0.75
    with pytest.raises(ValueError, match="omit them"):
        model.model_.predict(timestamps, steps=1)
    kc.serving_model(model).save(tmp_path / "model.keras")
    for labels in (
        model.model_.predict(timestamps, verbose=0).argmax(axis=1),
        kc.answer(model.model_, timestamps).label.astype(int),
        compute_outputs(kc.serving_model(model), timestamps),
        keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(timestamps),
        pickle.loads(pickle.dumps(model)).predict(timestamps),
    ):
        np.testing.assert_array_equal(labels, model.predict(timestamps))


@many_traces
@pytest.mark.parametrize("has_custom_encoder", [False, True])
@pytest.mark.usefixtures("few_features")
def test_missing_values_are_imputed_and_empty_sample_is_rejected(has_custom_encoder):
    x, y = make_blobs(200, width=20)
    incomplete = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
    incomplete[0] = np.nan
    if has_custom_encoder:
        model = make_network_classifier(encoder=kc.build_encoder(20)).fit(incomplete, y)
    else:
        model = make_network_classifier(epochs=3).fit(x, y)
    prediction = model.answer(incomplete)
    assert (prediction.label == y).mean() > 0.98
    assert not prediction.known[0]


@one_backend
@pytest.mark.usefixtures("few_features")
def test_sparse_input_matches_dense_input():
    x, y = make_blobs(150, width=20)
    x = x * (x > 0)
    expected = make_network_classifier(epochs=3).fit(x, y).predict_proba(x)
    model = make_network_classifier(epochs=3).fit(sparse.coo_matrix(x), y)
    assert kc.top_k(model, x[:3], 2)[0][:, 0].tolist() == [0, 1, 2]
    for x_test in (x, sparse.csc_array(x)):
        np.testing.assert_allclose(model.predict_proba(x_test), expected, atol=1e-3)


@many_traces
@pytest.mark.usefixtures("few_features")
def test_million_sparse_columns_support_self_training_and_added_class():
    rng, y = np.random.default_rng(0), np.arange(400) % 4
    texts = [" ".join(f"w{w}" for w in rng.integers(0, 30, 8) + 30 * label) for label in y]
    x, is_old = HashingVectorizer().transform(texts), y < 3
    model = kc.SemiSupervisedCorelClassifier(epochs=2, max_iter=1, random_state=0)
    model.fit(x[is_old], np.where(np.arange(300) < 60, y[is_old], -1))
    assert model.add_classes(x[~is_old][:20], y[~is_old][:20]).score(x, y) > 0.9
    assert kc.top_k(model, x[:2], 3)[0][:, 0].tolist() == [0, 1]
    assert model.preprocess(x[:2]).shape == (2, 2048)


def make_logs_table():
    """A table of the column types that a CSV file does not preserve."""
    start = pd.date_range("2024-03-01", periods=60, freq="31h", tz="America/Los_Angeles")
    return pd.DataFrame(
        {
            "zoned": start,
            "day": start.strftime("%d/%m/%Y"),
            "month": pd.period_range("2020-01", periods=60, freq="M"),
            "wait": pd.to_timedelta(np.arange(60), "min"),
            "postcode": pd.Categorical(["01234", "00500", "90210"] * 20),
            "sku": [str(1900 + 7 * index) for index in range(60)],
            "unused": None,
        }
    )


def fit_preprocessor(table):
    preprocessor = TablePreprocessor()
    preprocessor.fit_transform(table)
    return preprocessor


@one_backend
class TestPreprocessor:
    def test_output_names_follow_columns(self):
        assert {"sku", "wait", "postcode_01234"} < set(
            fit_preprocessor(make_logs_table()).output_names
        )

    def test_serialized_forms_give_equal_values(self):
        table = make_logs_table()
        to_numeric = fit_preprocessor(table).to_numeric
        expected = to_numeric(table)
        from_csv = pd.read_csv(io.StringIO(table.to_csv(index=False)))
        with_iso_dates = table.assign(day=table["zoned"].dt.strftime("%F"))
        np.testing.assert_array_equal(to_numeric(from_csv), expected)
        np.testing.assert_array_equal(to_numeric(with_iso_dates), expected)
        np.testing.assert_array_equal(to_numeric(table.to_dict("records")[5:6]), expected[5:6])

    def test_none_is_missing_in_every_column_type(self):
        values = fit_preprocessor(make_logs_table()).to_numeric([dict.fromkeys(make_logs_table())])
        assert not np.nan_to_num(values).any()

    def test_nat_is_missing_in_numeric_column(self):
        preprocessor = fit_preprocessor(pd.DataFrame({"size": [1, 2]}))
        assert np.isnan(preprocessor.to_numeric([{"size": pd.NaT}])).all()

    def test_polars_category_of_digits_is_one_hot_encoded(self):
        table = pl.DataFrame({"postcode": ["01234", "2000"]}).cast(pl.Categorical)
        assert fit_preprocessor(table).to_numeric(table).tolist() == [[1, 0], [0, 1]]

    def test_blank_text_column_is_dropped(self):
        table = pd.DataFrame({"size": [1, 2], "note": ["", None]})
        assert fit_preprocessor(table).to_numeric(table).tolist() == [[1], [2]]

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ({"zoned": make_logs_table()["zoned"].dt.tz_localize(None)}, "with a time zone"),
            ({"zoned": "2024-03-01 10:00"}, "with a time zone"),
            ({"zoned": 1.7e9}, "Expected dates"),
            ({"month": "01/02/2020"}, "year, month, day"),
            ({"wait": 60}, "Expected durations"),
        ],
    )
    def test_ambiguous_format_raises(self, columns, message):
        with pytest.raises(ValueError, match=message):
            fit_preprocessor(make_logs_table()).to_numeric(make_logs_table().assign(**columns))


@many_traces
@pytest.mark.usefixtures("few_features")
def test_sentinel_values_do_not_distort_column_scale():
    x, y = make_blobs(150, 3, 2, spread=0.2)
    corrupted = x.copy()
    corrupted[7], corrupted[8:12, 0] = 99999, -999
    assert make_network_classifier(epochs=3).fit(corrupted, y).score(x, y) > 0.95


@many_traces
@pytest.mark.usefixtures("few_features")
def test_zero_word_counts_are_rejected(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(200) % 4
    texts = [" ".join(f"w{w}" for w in rng.integers(0, 80, 4) + 40 * label) for label in y]
    vectorizer = CountVectorizer().fit(texts)
    model = make_network_classifier(epochs=3).fit(vectorizer.transform(texts), y)
    x = vectorizer.transform([texts[0], "hello"])
    assert model.score_samples(x)[1] == 0
    kc.serving_model(model, reject=True).save(tmp_path / "model.keras")
    served = keras.saving.load_model(tmp_path / "model.keras")
    assert compute_outputs(served, model.preprocess(x)).tolist() == [0, -1]


@many_traces
@pytest.mark.parametrize("start", [0, 1, 2020])
@pytest.mark.usefixtures("few_features")
def test_integer_column_names_are_matched_by_name(start):
    x, y = make_blobs(15)
    table = pd.DataFrame(x, columns=range(start, start + 6))
    model = kc.CorelClassifier(random_state=0).fit(table, y)
    np.testing.assert_array_equal(model.predict(table.iloc[:, ::-1]), model.predict(x))
    for shifted in (start - 1, start + 1):  # As when the wrong column of a file is dropped.
        with pytest.raises(ValueError, match=rf"\[{start}, .*Received \[{shifted}, "):
            model.predict(table.set_axis(range(shifted, shifted + 6), axis=1))
    with pytest.raises(ValueError, match=r"\[(row|sample)\]"):
        model.predict(table.iloc[0].to_dict())


@many_traces
def test_table_of_few_distinct_samples_is_learned_exactly():
    bits = np.random.default_rng(0).integers(0, 2, (2000, 6))
    parity = bits.sum(axis=1) % 2
    model = kc.CorelClassifier(random_state=0).fit(bits[:1500], parity[:1500])
    assert model.score(bits[1500:], parity[1500:]) == 1
