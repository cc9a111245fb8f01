import re
import subprocess
import sys

import pytest

from pipeline.config.builder import RECIPES
from pipeline.config.error_messages import list_config_keys
from pipeline.config.schema import Config
from tests.helpers import ROOT
from tests.pipeline.config.helpers import build_config


@pytest.mark.parametrize("recipe", RECIPES)
def test_config_round_trips_through_json(recipe):
    config = build_config(f"recipe={recipe}")
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_importing_cli_imports_no_heavy_library():
    script = "import sys, pipeline.cli; print({'tensorflow', 'tfx', 'pandas', 'apache_beam'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_documented_keys_equal_config_keys():
    reference_text = (ROOT / "docs/configuration.md").read_text()
    documented_keys = set(re.findall(r"^\| `([\w.*]+)` \|", reference_text, re.MULTILINE)) - set(RECIPES)
    keys = {
        key for key in list_config_keys(Config) if not key.startswith(("train.pre_phases.", "kubeflow.tolerations."))
    }
    leaf_keys = {key for key in keys if not any(other_key.startswith(f"{key}.") for other_key in keys)}
    assert documented_keys == leaf_keys
