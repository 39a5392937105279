"""Runs the code that the README, the docs and the examples show."""

import doctest
import inspect
import re
import sys

import numpy as np
import pytest

import keras_corel as kc
from examples import (
    decode_centroids,
    demo,
    discovery,
    monitor,
    photo_sorter,
    reproduce_report,
    search,
    self_training,
    tcp,
    ticket_router,
)
from keras_corel import plots
from tests.helpers import ROOT, run_python

one_backend = pytest.mark.one_backend
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def get_page_code(page, hub=False):
    """Joins the page's Python blocks: with `hub`, those that need that extra, else the others."""
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page].read_text("utf-8"), re.S)
    is_hub_page = page in ("text.md", "pictures.md")
    return "\n".join(
        block for block in blocks if hub == (is_hub_page or "CorelTextClassifier()" in block)
    )


@one_backend
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if get_page_code(page) and page != "README.md"],
)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(get_page_code(page), namespace)
    assert "model" in namespace


def test_readme_code_rejects_an_unknown_class_and_then_adds_it():
    before, after = get_page_code("README.md").split("model = kc.add_classes")
    namespace = {}
    exec(before, namespace)
    assert kc.answer(namespace["model"], namespace["nines"]).known.mean() < 0.2
    exec("model = kc.add_classes" + after, namespace)
    assert (kc.answer(namespace["model"], namespace["nines"][10:]).label == 9).mean() > 0.55


@one_backend
def test_links_resolve_and_api_reference_lists_every_public_name():
    for path in PAGES.values():
        for target in re.findall(r"\]\(([^)#:]+)[#)]", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
    listed = re.findall(r"^::: keras_corel\.(?:plots\.)?(\w+)$", PAGES["api.md"].read_text(), re.M)
    assert sorted(listed) == sorted(PUBLIC)


@one_backend
def test_api_reference_documents_named_defaults():
    documented = dict(re.findall(r"`([A-Z_]+)` \(([\d.,]+)\)", PAGES["api.md"].read_text()))
    expected = {}
    for item in PUBLIC.values():
        for name in re.findall(r": [^=\n]+ = ([A-Z_]{3,})[,)]", inspect.getsource(item)):
            expected[name] = f"{getattr(inspect.getmodule(item), name):,}"
    assert documented == expected


PUBLIC = {name: getattr(module, name) for module in (kc, plots) for name in module.__all__}


@pytest.mark.many_traces
@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_documents_all_parameters_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    item = PUBLIC[name]
    namespace = {}
    text = inspect.getdoc(item)
    signature = inspect.signature(item.__init__ if inspect.isclass(item) else item)
    documented = re.findall(r"^    (\w+):", text.split("Args:")[1].split("Returns:")[0], re.M)
    parameters = [p.name for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    assert documented == [parameter for parameter in parameters if parameter != "self"]
    assert "Returns:" in text
    exec(get_page_code("api.md"), namespace)
    example = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@one_backend
def test_import_does_not_load_heavy_dependencies():
    program = """
import sys, keras
before = set(sys.modules)
import keras_corel
loaded = {name.split(".")[0] for name in set(sys.modules) - before}
print(loaded & {"keras_tuner", "matplotlib", "sklearn", "tensorboard"})
"""
    assert run_python("-c", program).strip() == "set()"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_main(example, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["example", *arguments])
        example.main()
        return capsys.readouterr().out

    return run_main


def parse_scores(text, pattern):
    return [float(number) for number in re.findall(pattern + r"(\d\.\d+)", text)]


def test_demo(run_example, tmp_path):
    accuracy, _ = parse_scores(run_example(demo, "--epochs", "4"), r"Test accuracy with \w+: ")
    assert accuracy > 0.95
    assert {p.name for p in (tmp_path / "output").iterdir()} == {"digits.keras", "latent_space.png"}


@one_backend
def test_reproduce_report(run_example, tmp_path):
    stdout = run_example(reproduce_report, "--seeds", "1", "--epochs", "2", "--rows", "200")
    assert all(f"| {name} |" in stdout for name in reproduce_report.PUBLISHED)
    assert len(list((tmp_path / "output").glob("*.png"))) == 3


@one_backend
def test_search_and_monitor(run_example, tmp_path):
    assert parse_scores(run_example(search, "--trials", "1"), "Test accuracy: ")[0] > 0.5
    run_example(monitor, "--epochs", "1")
    assert {path.name for path in (tmp_path / "output/logs").iterdir()} == {"trial_0", "digits"}


@pytest.mark.many_traces
def test_self_training(run_example):
    supervised, semi_supervised = parse_scores(run_example(self_training), ": ")
    assert semi_supervised > supervised + 0.05


@pytest.mark.many_traces
def test_discovery(run_example):
    assert len(run_example(discovery).split("Classes now:")[1].split()) > 7


@pytest.mark.many_traces
def test_tcp(run_example):
    baseline, with_tcp = parse_scores(run_example(tcp), ": ")
    assert with_tcp > baseline


@one_backend
def test_decode_centroids():
    y = np.arange(1000) % 10
    figure = decode_centroids.decode_centroids(np.eye(16, dtype="float32")[y], y, epochs=25)
    assert [axes.images[0].get_array().argmax() for axes in figure.axes[:10]] == list(range(10))


@pytest.mark.hub
def test_text_page_and_ticket_router(run_example):
    stdout = run_example(ticket_router)
    assert stdout.count("sent yet? -> card_delivery") == stdout.count("purr -> none of") == 2
    assert stdout.count("log in -> logging_in") == 1
    for page in ("README.md", "text.md"):
        exec(get_page_code(page, hub=True), {"kc": kc})


@pytest.mark.hub
def test_image_page_and_photo_sorter(run_example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(get_page_code("pictures.md", hub=True), {})
    run_example(photo_sorter, "photos", "photos/flower")
    assert len(list((tmp_path / "output/sorted/flower").iterdir())) == 3
    assert kc.load("output/sorter.keras").score("photos") == 1
