import importlib
import shutil
import subprocess
import sys

import pytest

from components.candidate.cache_keys import compute_training_key
from pipeline.config.schema import Config
from tests.helpers import ROOT

CUSTOM_MODEL = {"kind": "custom", "builder": "user_package.model:build"}
USER_FILES = {
    "user_package/__init__.py": "",
    "user_package/model.py": (
        "import keras\nfrom . import sibling\nfrom direct_import import width\nfrom importlib import import_module\n"
        "SETTINGS = 'sizes.json', 'plugin', 'tables', 'depth.txt', 'backbone'\n"
        "def build(*_):\n    import lazy.inner\n"
    ),
    "user_package/sibling.py": "from user_package import model",
    "user_package/unused.py": "",
    "user_package/sizes.json": "[1]",
    "user_package/tables/depth.txt": "",
    "user_package/backbone/saved_model.pb": "",
    "direct_import.py": "from transitive_import import width",
    "transitive_import.py": "width = 1",
    "lazy/inner.py": "",
    "plugin.py": "",
}
# Prints the training key, then edits each argument's files in turn, and prints the key again.
EDIT_AND_PRINT_SCRIPT = """
import pathlib, sys
from components.candidate.cache_keys import compute_training_key
from trainer_module.config import TrainingSettings
for file_names in ["", *sys.argv[1:]]:
    for file_name in file_names.split():
        (path,) = pathlib.Path("trainer_module").rglob(file_name)
        path.write_text(path.read_text() + "\\nEDITED = True\\n")
    print(compute_training_key(TrainingSettings(), ""))
"""


def compute_key(training_digest="data", **config):
    return compute_training_key(Config(**config), training_digest)


@pytest.fixture
def user_code_directory(tmp_path, monkeypatch):
    for name, text in USER_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    return tmp_path


def test_training_key_depends_on_training_settings_and_data_but_not_gate():
    assert compute_key(gate={"min_accuracy": 0.9}, name="other") == compute_key()
    assert len({compute_key(), compute_key(train={"epochs": 7}), compute_key(seed=1), compute_key("other data")}) == 4


@pytest.mark.parametrize("file_name", sorted(set(USER_FILES) - {"user_package/unused.py"}))
def test_training_key_depends_on_every_file_that_builder_references(user_code_directory, file_name):
    original_key = compute_key(model=CUSTOM_MODEL)
    (user_code_directory / file_name).write_text(USER_FILES[file_name] + "\nextra = 2")
    assert compute_key(model=CUSTOM_MODEL) != original_key


def test_training_key_ignores_comments_and_unimported_modules(user_code_directory):
    original_key = compute_key(model=CUSTOM_MODEL)
    (user_code_directory / "user_package/unused.py").write_text("extra = 2")
    (user_code_directory / "transitive_import.py").write_text("# A comment.\nwidth = (1)\n")
    assert compute_key(model=CUSTOM_MODEL) == original_key


def test_training_key_follows_sys_path_changes_but_not_unimported_strings(user_code_directory):
    (user_code_directory / "lib").mkdir()
    (user_code_directory / "lib/vendored.py").write_text("width = 1")
    source = "import os, sys; sys.path.append(os.path.dirname(__file__) + '/lib'); import vendored; build = 'plugin'"
    (user_code_directory / "path_builder.py").write_text(source)
    config = Config(model={"kind": "custom", "builder": "path_builder:build"}).pin_weights()
    original_key = compute_training_key(config, "")
    (user_code_directory / "plugin.py").write_text("extra = 2")
    assert compute_training_key(config, "") == original_key
    (user_code_directory / "lib/vendored.py").write_text("width = 2")
    assert compute_training_key(config, "") != original_key


def test_training_key_depends_only_on_modules_that_affect_model(tmp_path):
    for package in ("components", "trainer_module"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    edits = ["console.py errors.py files.py fastnet.py", "resnet.py", "optimizers.py"]
    output = subprocess.check_output([sys.executable, "-c", EDIT_AND_PRINT_SCRIPT, *edits], cwd=tmp_path)
    original_key, unrelated_edit_key, model_edit_key, optimizer_edit_key = output.split()
    assert unrelated_edit_key == original_key
    assert len({original_key, model_edit_key, optimizer_edit_key}) == 3


def test_training_key_depends_on_weights_content_but_not_path(tmp_path):
    def compute_weights_key(file_name, content):
        (tmp_path / file_name).write_text(content)
        return compute_key(model={"kind": "vgg16", "weights": str(tmp_path / file_name)}, preprocess={"size": 224})

    assert compute_weights_key("a.h5", "one") == compute_weights_key("b.h5", "one")
    assert compute_weights_key("a.h5", "one") != compute_weights_key("a.h5", "two")


def test_pin_weights_resolves_hugging_face_revision_to_commit(monkeypatch, tmp_path):
    commit = "c" * 40
    requested_revisions = []

    def download_file(repository, file_name, revision):
        requested_revisions.append(revision)
        return tmp_path / "snapshots" / commit / file_name

    def pin_model(**model):
        return Config(model={"kind": "vgg16", **model}, preprocess={"size": 224}).pin_weights().model

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    default_model = pin_model()
    default_commit = default_model.weights.partition("@")[2]
    assert len(default_commit) == len(commit)
    default_model.get_weights_file()
    assert pin_model(weights="team/vgg").weights == f"team/vgg@{commit}"
    assert pin_model(weights="team/vgg@v2").weights == f"team/vgg@{commit}"
    assert requested_revisions == [default_commit, "main", "v2"]
