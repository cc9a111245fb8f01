"""`recipe: auto`, with small random networks in place of the pretrained ones, and the heatmaps of its release."""

import base64
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from components.candidate.search import candidates, search
from components.registry.registry import Registry
from pipeline import Models, load_config, run
from pipeline.config.overrides import load_overrides, parse_override
from pipeline.server.app import create_app
from pipeline.server.decoder_pool import TieredDecoderPool
from pipeline.server.model_watcher import ModelWatcher
from tests.helpers import make_image, run_cli, run_cli_json, save_image
from tests.random_weights import write_dinov2_weights, write_mobilenet_weights, write_resnet_weights

SIDE = 100


def write_photos(data_directory, indices):
    """The center has the color of the class, apart from some wrong labels. The background is irrelevant."""
    for index in indices:
        photo = make_image(index, SIDE)
        photo.paste(
            Image.blend(make_image(-index % 999, 56), Image.new("RGB", (56, 56), ["red", "blue"][index % 2]), 0.8),
            (22, 22),
        )
        class_name = ["red", "blue"][(index + (index % 11 == 0)) % 2]
        save_image(
            photo, data_directory / ["train", "train", "train", "val", "test"][index % 5] / class_name / f"{index}.png"
        )


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    writers = {"dinov2": write_dinov2_weights, "mobilenet": write_mobilenet_weights, "resnet": write_resnet_weights}
    weights_files = {family: root / f"{family}.safetensors" for family in writers}
    for family, write_weights in writers.items():
        write_weights(weights_files[family])
    write_photos(root / "data", range(200))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "trainer_module.models.pretrained.download_weights",
            lambda model_id: next(path for family, path in weights_files.items() if family in model_id),
        )
        patch.setattr(search, "_ROUND_EXAMPLES", (32, 32))
        patch.setattr(search, "_MAX_LIGHT_LOSS_RATIO", np.inf)
        patch.setattr(candidates, "_FINE_TUNING_EXAMPLES", 1200)
        patch.setattr(candidates, "_LIGHT_SIZE", 56)
        config = load_config(data=root / "data", workspace=root / "workspace")
        yield SimpleNamespace(root=root, config=config, result=run(config))


def test_search_tries_frozen_and_fine_tuned_candidates_and_records_its_choice(first_night):
    result = first_night.result
    assert (first_night.config.recipe, result.status) == ("auto", "promoted")
    assert result.test_accuracy > 0.8
    choice = result.recipe_choice
    assert [trial.training_examples for trial in choice.trials] == [0, 0, 0, 0, 32, 32, 64]
    assert choice.candidate.format_options().replace("'", "&#39;") in Path(result.report).read_text()

    # The printed options give the settings that were trained.
    _, recipe, *options = shlex.split(choice.candidate.format_options())
    fixed_config = load_overrides(None, [("recipe", recipe), *map(parse_override, options[1::2])]).build_config()
    record = Models(first_night.config.workspace).records()[1]
    assert fixed_config.dump_training_settings().items() <= record.config.items()


def test_report_shows_a_heatmap_beside_each_mistake(first_night):
    (figures_file,) = first_night.config.workspace.glob("artifacts/Report/figures/*/figures.json")
    mistakes = json.loads(figures_file.read_bytes())["exhibits"]["mistakes"]
    assert mistakes
    assert all(mistake["heatmap"] != mistake["image"] for mistake in mistakes)


def test_predict_and_serve_return_the_same_heatmap(first_night, tmp_path):
    workspace = first_night.config.workspace
    photos = [save_image(make_image(index, 300).resize((300, 150)), tmp_path / f"{index}/a.png") for index in range(2)]
    rows = run_cli_json("predict", *photos, "--heatmaps", tmp_path / "heatmaps", "--workspace", workspace)
    assert [Image.open(row["overlay"]).size for row in rows] == [(300, 150)] * 2
    assert len(list((tmp_path / "heatmaps").iterdir())) == 2
    assert "heatmap" not in run_cli_json("predict", photos[0], "--workspace", workspace)[0]
    assert (
        "inside the input"
        in run_cli("predict", tmp_path, "--heatmaps", tmp_path / "x", "--workspace", workspace, code=2).stderr
    )

    thin_photo = save_image(Image.new("RGB", (9000, 1)), tmp_path / "thin.png")
    assert Models(workspace).predict(thin_photo, heatmaps=tmp_path / "heatmaps")[0].overlay

    app = create_app(ModelWatcher(Registry(first_night.config.registry)), TieredDecoderPool(1 << 20), "classifier")
    content = photos[0].read_bytes()
    response = app.test_client().post(
        "/v1/models/classifier:predict?heatmaps=true", data=content, content_type="image/png"
    )
    np.testing.assert_allclose(response.json["predictions"][0]["heatmap"], rows[0]["heatmap"], atol=0.01)
    inputs = [{"datatype": "BYTES", "data": [base64.b64encode(content).decode()]}]
    response = app.test_client().post(
        "/v2/models/classifier/infer", json={"inputs": inputs, "outputs": [{"name": "heatmap"}]}
    )
    assert response.json["outputs"][0]["shape"] == [1, 64, 64]


def test_later_run_keeps_the_choice_even_in_a_new_workspace(first_night, monkeypatch):
    monkeypatch.setattr(search, "search_recipes", lambda *_: pytest.fail("Unexpected search"))
    assert run(first_night.config).status == "unchanged"
    root = first_night.root
    write_photos(root / "data", range(200, 210))
    result = run(load_config(data=root / "data", workspace=root / "other", serving_dir=root / "workspace/serving"))
    assert result.status != "unchanged"
    assert result.recipe_choice == first_night.result.recipe_choice
