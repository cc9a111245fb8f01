"""Normalization from the weights' config files, and downloads from a loopback Hugging Face server."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from components.candidate.cache_keys import compute_features_key, compute_training_key
from pipeline import load_config
from trainer_module.config import TrainingSettings
from trainer_module.errors import ConfigError, VisiongateError
from trainer_module.input.config import Normalization
from trainer_module.models.backbones import TORCHVISION
from trainer_module.models.registry import parse_model_config

COMMIT = "c" * 40
TIMM_STATISTICS = {"mean": [0.5] * 3, "std": [0.5] * 3}
TIMM_CONFIG = {"architecture": "mobilenetv3_large_100", "pretrained_cfg": TIMM_STATISTICS}
SYMMETRIC_NORMALIZATION = Normalization(mean=[127.5] * 3, deviation=[127.5] * 3)


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if not self.server.drops_connections:
            self.wfile.write(self.server.files.get(self.path.rpartition("/")[2], b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.files = {"model.safetensors": b"weights"}
        server.drops_connections = False
        download_file = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def local_model_keys(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    return {"kind": "mobilenetv3", "weights": str(tmp_path / "model.safetensors")}


@pytest.mark.parametrize(
    ("filename", "config", "expected"),
    [
        ("config.json", TIMM_CONFIG, SYMMETRIC_NORMALIZATION),
        ("config.json", {"architecture": "mobilenetv3_large_100", **TIMM_STATISTICS}, SYMMETRIC_NORMALIZATION),
        ("config.json", {"model_type": "dinov2"}, TORCHVISION),
        ("config.json", [{"camera": 1}], TORCHVISION),
        ("preprocessor_config.json", [], TORCHVISION),
        ("preprocessor_config.json", {"image_mean": 0.5, "image_std": [0.5] * 3}, SYMMETRIC_NORMALIZATION),
        (
            "preprocessor_config.json",
            {"do_rescale": False, "image_mean": 127.5, "image_std": 127.5},
            SYMMETRIC_NORMALIZATION,
        ),
        ("preprocessor_config.json", {"do_normalize": False}, Normalization(mean=[0] * 3, deviation=[255] * 3)),
    ],
)
def test_normalization_is_read_from_config_file(hub_server, local_model_keys, tmp_path, filename, config, expected):
    hub_server.files[filename] = json.dumps(config).encode()
    (tmp_path / filename).write_text(json.dumps(config))
    assert parse_model_config(local_model_keys).normalization == expected
    assert parse_model_config({"kind": "mobilenetv3", "weights": "team/model"}).normalization == expected


def test_normalization_uses_cached_config_files_offline(hub_server, monkeypatch):
    hub_server.files["preprocessor_config.json"] = b'{"image_mean": 0.5, "image_std": 0.5}'
    model_config = parse_model_config({"kind": "mobilenetv3", "weights": f"team/model@{COMMIT}"})
    assert model_config.normalization == SYMMETRIC_NORMALIZATION
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert model_config.normalization == SYMMETRIC_NORMALIZATION


def test_uncached_config_file_error_names_file_offline(hub_server, monkeypatch):
    model_config = parse_model_config({"kind": "mobilenetv3", "weights": f"team/model@{COMMIT}"})
    model_config.get_weights_file()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(VisiongateError, match=r"\(file config\.json\).*network access to cache config\.json"):
        compute_features_key(TrainingSettings(model=model_config))


def test_normalization_changes_cache_keys(local_model_keys, tmp_path):
    settings = TrainingSettings(model=local_model_keys)
    keys = {compute_training_key(settings, "data"), compute_features_key(settings)}
    (tmp_path / "config.json").write_text(json.dumps(TIMM_CONFIG))
    assert keys.isdisjoint({compute_training_key(settings, "data"), compute_features_key(settings)})


@pytest.mark.parametrize(
    "text",
    ["{", '{"image_mean": 0.5}', '{"image_mean": 0, "image_std": 0}', '{"image_mean": [1, 2], "image_std": 1}'],
)
def test_invalid_config_file_raises_config_error(local_model_keys, tmp_path, text):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(ConfigError, match=r"preprocessor_config\.json"):
        compute_features_key(TrainingSettings(model=local_model_keys))


def test_second_backbone_with_different_normalization_is_rejected(local_model_keys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TIMM_CONFIG))
    settings = TrainingSettings(model=local_model_keys | {"beside": "resnet18"})
    with pytest.raises(ConfigError, match=r"Set model\.beside to null"):
        compute_features_key(settings)


@pytest.mark.parametrize("weights", ["team/model", f"team/model@{COMMIT}"], ids=["weights", "config"])
def test_interrupted_download_raises_and_succeeds_on_retry(hub_server, weights):
    hub_server.files["config.json"] = json.dumps(TIMM_CONFIG).encode()
    hub_server.drops_connections = True
    settings = TrainingSettings(model={"kind": "mobilenetv3", "weights": weights})
    with pytest.raises(VisiongateError, match="Cannot download the weights team/model"):
        compute_features_key(settings.pin_weights())
    hub_server.drops_connections = False
    assert settings.model.normalization == SYMMETRIC_NORMALIZATION


@pytest.mark.parametrize(
    ("weights_config", "expected_size"),
    [
        ({"architecture": "efficientnet_b2", "pretrained_cfg": {"input_size": [3, 256, 256]}}, 256),
        ({"model_type": "vit", "image_size": 384}, 384),
        ({"model_type": "vit"}, 224),
    ],
)
def test_default_size_comes_from_the_weights_config(tmp_path, weights_config, expected_size):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps(weights_config))
    overrides = {"model.kind": "vit", "model.weights": str(tmp_path / "model.safetensors")}
    assert load_config(None, overrides).preprocess.size == expected_size
    assert load_config(None, overrides | {"preprocess.size": [32, 64]}).preprocess.size == (32, 64)
