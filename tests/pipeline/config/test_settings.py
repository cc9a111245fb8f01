import pytest

from pipeline.config.settings import read_settings
from tests.helpers import run_cli
from tests.pipeline.config.helpers import build_config
from trainer_module.errors import ConfigError


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "config.yaml"


def test_read_settings_keeps_strings_and_accepts_bom_and_crlf(config_path):
    config_path.write_bytes(b"\xef\xbb\xbfname: 007\r\ntrain:\r\n  class_weights: {no: 2, 1.5: 3}\r\n")
    config = build_config(config_path=config_path)
    assert config.name == "007"
    assert config.train.class_weights == {"no": 2, "1.5": 3}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("a: [1\n", "line 2: not valid YAML"), ("seed: 1\nseed: 2\n", "set twice"), ("- 1", "must be a mapping")],
)
def test_read_settings_rejects_invalid_yaml(config_path, text, expected_message):
    config_path.write_text(text)
    with pytest.raises(ConfigError, match=expected_message):
        read_settings(config_path)


@pytest.mark.parametrize("text", ["", "\n  \n", "# data: photos\n", "---\n", "{}"])
def test_read_settings_rejects_empty_config(config_path, text):
    config_path.write_text(text)
    with pytest.raises(ConfigError, match="config.yaml sets nothing"):
        read_settings(config_path)


@pytest.mark.parametrize(("text", "key"), [("null: 1", "null"), ("~: 1", "~"), ("train: {null: 1}", "train.null")])
def test_null_key_is_reported_as_unknown(config_path, text, key):
    config_path.write_text(text)
    with pytest.raises(ConfigError, match=f"^{key}: there is no such key"):
        build_config(config_path=config_path)


def test_run_with_invalid_yaml_exits_2_without_creating_workspace(config_path, tmp_path):
    config_path.write_text("a: [1\n")
    assert "line 2: not valid YAML" in run_cli("run", config_path, code=2, cwd=tmp_path).stderr
    assert not (tmp_path / "workspace").exists()
