import pytest

from pipeline import load_config
from pipeline.config.recipe_selection import select_recipe_for_sample
from tests.helpers import make_image, run_cli, save_image, write_class_directories
from tests.pipeline.config.helpers import build_config
from trainer_module.errors import ConfigError


@pytest.mark.parametrize(
    ("image_count", "image_size", "expected_settings"),
    [
        (3000, 375, {"recipe": "auto"}),
        (300, 375, {"recipe": "auto"}),
        (60_000, 32, {"recipe": "fast", "preprocess": {"fit": "squash"}}),
    ],
)
def test_selected_recipe_depends_on_image_count_and_size(image_count, image_size, expected_settings):
    assert select_recipe_for_sample(image_count, image_size, is_grayscale=False).settings == expected_settings


@pytest.mark.parametrize(("is_grayscale", "asymmetric_class"), [(True, None), (False, "arrow")])
def test_grayscale_or_asymmetric_images_disable_flips(is_grayscale, asymmetric_class):
    assert select_recipe_for_sample(60_000, 28, is_grayscale, asymmetric_class).settings["preprocess"]["flip"] is False


def test_load_config_accepts_override_valid_only_for_selected_recipe(tmp_path):
    for class_name in ("cat", "dog"):
        save_image(make_image(0, 300), tmp_path / "photos" / class_name / "0.png")
    config = load_config(overrides={"preprocess.pad": 40}, data=tmp_path / "photos", workspace=tmp_path / "workspace")
    assert config.recipe == "photos"


def test_override_invalid_for_every_recipe_is_rejected_before_reading_data():
    with pytest.raises(ConfigError, match="Did you mean train.epochs"):
        build_config("data=nowhere", "train.epocs=5")


def test_init_writes_config_equal_to_automatic_selection(tmp_path):
    data_directory = write_class_directories(tmp_path / "my: pets #1", count=3)
    run_cli("init", data_directory.name, cwd=tmp_path)
    written_config = load_config(tmp_path / "visiongate.yaml", workspace=tmp_path / "workspace")
    selected_config = load_config(data=data_directory, workspace=tmp_path / "workspace")
    assert written_config.model_dump(exclude={"set_by_user"}) == selected_config.model_dump(exclude={"set_by_user"})
    assert "already exists" in run_cli("init", data_directory.name, cwd=tmp_path, code=2).stderr
