"""The import order of the subpackages, and the extension point that CONTRIBUTING.md describes."""

import ast
import re
import shutil

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.one_backend
PACKAGE_DIRECTORY = ROOT / "keras_corel"
CONTRIBUTING = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
# A module may import from its own entry and from earlier ones.
IMPORT_ORDER = [
    ["type_aliases"],
    ["checks"],
    ["ops"],
    ["class_statistics"],
    ["similarities"],
    ["data"],
    ["backend"],
    ["layers"],
    ["losses"],
    ["metrics"],
    ["engine"],
    ["models"],
    ["plots"],
    ["callbacks"],
    ["preprocessing", "encoders"],
    ["inspection"],
    ["calibration"],
    ["editing"],
    ["semi_supervised"],
    ["saving"],
    ["tuning"],
    ["estimators"],
]
RANKS = {name: rank for rank, names in enumerate(IMPORT_ORDER) for name in names}


def iterate_internal_imports():
    """Yields each importing module's path, its subpackage, and the dotted name that it imports."""
    for path in sorted(set(PACKAGE_DIRECTORY.rglob("*.py")) - {PACKAGE_DIRECTORY / "__init__.py"}):
        subpackage = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                    if name.startswith("keras_corel."):
                        yield path, subpackage, name.removeprefix("keras_corel.")


def test_imports_follow_the_order():
    for path, subpackage, name in iterate_internal_imports():
        assert RANKS[name.split(".")[0]] <= RANKS[subpackage], f"{path} imports {name}"


def test_only_saving_imports_migrations():
    for path, subpackage, name in iterate_internal_imports():
        assert subpackage == "saving" or not name.startswith("saving.migrations"), path


def test_the_documented_layout_matches_the_import_order():
    table = CONTRIBUTING.split("| Module | Contents |")[1].split("\n\n")[0]
    first_column = " ".join(line.split("|")[1] for line in table.strip().splitlines())
    assert re.findall(r"`(\w+)(?:/|\.py)`", first_column) == list(RANKS)


DOT_SIMILARITY_SCRIPT = """
import keras_corel as kc
from tests.helpers import *
x, y = make_blobs(120, 4)
model = make_model(similarity="dot")
fit_model(model, x[y < 3], y[y < 3])
model = kc.add_classes(model, x[y == 3])
model.save("model.keras")
model, features = keras.saving.load_model("model.keras"), encode_samples(model, x)
expected = features @ compute_class_means(features, y).T
np.testing.assert_allclose(compute_outputs(model, x), expected, atol=1e-3)
"""


def test_a_new_similarity_needs_only_one_module(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "keras_corel")
    example = CONTRIBUTING.split("```python")[1].split("```")[0]
    (tmp_path / "keras_corel" / "similarities" / "dot.py").write_text(example)
    run_python("-c", DOT_SIMILARITY_SCRIPT, cwd=tmp_path)
