import pytest

from pipeline import load_config
from pipeline.config.builder import RECIPES
from tests.pipeline.config.helpers import build_config
from trainer_module.errors import ConfigError
from trainer_module.schedules import SCHEDULES


def test_flags_override_file_and_file_overrides_recipe(tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("recipe: resnet20\ndata: pets\ngate:\ntrain: {epochs: 7, batch_size: 9}\n")
    config = build_config("train.epochs=5", "train.learning_rate=1e-3", config_path=config_path)
    assert config.train.epochs == 5
    assert config.train.learning_rate == 0.001
    assert config.train.batch_size == 9
    assert config.data.path == str(tmp_path / "pets")
    assert config.data.validation_share == 0.05


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_accepts_every_schedule_kind_and_keeps_default_name(recipe):
    for kind, schedule_class in SCHEDULES.items():
        config = build_config(f"recipe={recipe}", "data=pets", f"train.schedule.kind={kind}", "train.epochs=1")
        assert type(config.train.schedule) is schedule_class
        assert config.name == "classifier"


def test_schedule_drops_keys_of_other_kinds():
    schedule = build_config("recipe=decay-study", "train.schedule.every=3", "train.schedule.kind=step").train.schedule
    assert schedule.model_dump() == {"kind": "step", "warmup_epochs": 0, "per_batch": False, "factor": 0.25, "every": 3}


def test_model_drops_default_valued_keys_of_other_kinds():
    model = build_config("recipe=dense", "model.depth=20", "model.builder=").model
    assert model.model_dump() == {"kind": "dense", "units": [256, 128], "dropout": 0.2}


def test_changing_model_kind_drops_recipe_keys_and_keeps_user_keys():
    model = build_config("recipe=dense", "model.depth=8", "model.kind=resnet").model
    assert model.model_dump() == {"kind": "resnet", "depth": 8}


def test_list_index_overrides_one_element():
    config = build_config("recipe=vgg16-finetune", "train.pre_phases.0.epochs=2")
    assert config.train.pre_phases[0].epochs == 2
    assert config.train.pre_phases[0].trainable == "head"
    assert config.set_by_user == ["recipe", "train.pre_phases"]


@pytest.mark.parametrize(
    ("set_argument", "expected_recipe", "expected_kind", "expected_size"),
    [
        ("model.weights=timm/resnet18.a1_in1k", "photos", "resnet18", 224),
        ("model.weights=facebook/dinov2-small@main", "photos", "dinov2-small", 168),
        ("model.kind=mobilenetv3", "photos", "mobilenetv3", 224),
        ("model.weights=timm/vgg16.tv_in1k", "vgg16-finetune", "vgg16", 224),
    ],
)
def test_backbone_determines_recipe_and_image_size(set_argument, expected_recipe, expected_kind, expected_size):
    config = build_config("data=pets", set_argument)
    assert config.recipe == expected_recipe
    assert config.model.kind == expected_kind
    assert config.preprocess.size == expected_size


@pytest.mark.parametrize(
    ("set_arguments", "expected_message"),
    [
        (["recipe=fast", "model.kind=vgg16"], "start from --recipe vgg16-finetune"),
        (["recipe=photos", "preprocess.size=100"], "a multiple of 14"),
        (["model.kind=resnet50", "model.weights=timm/resnet18.a1_in1k"], "weights of kind resnet18"),
        (["recipe=dense", "model.weights=timm/vgg16.tv_in1k"], "one of these families: .*convnext"),
        (["recipe=photos", "model.beside=vgg16"], "beside must be one of"),
    ],
)
def test_incompatible_backbone_is_rejected(set_arguments, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        build_config(*set_arguments)


def test_demo_has_separate_name_and_default_recipe():
    assert build_config().name == "digits-demo"
    assert build_config().recipe == "digits"
    assert build_config("recipe=dense").name == "digits-demo"


def test_load_config_reads_integer_keys_as_class_names():
    assert load_config(overrides={"data.class_map": {1: 2}}).data.class_map == {"1": "2"}


@pytest.mark.parametrize(
    ("recipe", "weights", "expected_kind"),
    [
        ("resnet18-finetune", "timm/resnet34.tv_in1k", "resnet18"),
        ("photos", "timm/resnet18.tv_in1k", "resnet18"),
        ("photos", "google/vit-base-patch16-224", "vit"),
        ("photos", "timm/convnext_atto.d2_in1k", "convnext"),
    ],
)
def test_weights_of_a_family_replace_the_recipes_kind_only_if_it_cannot_load_them(recipe, weights, expected_kind):
    assert build_config(f"recipe={recipe}", f"model.weights={weights}").model.kind == expected_kind


def test_size_more_elongated_than_any_decoded_image_is_rejected():
    with pytest.raises(ConfigError, match="aspect ratio of at most 16"):
        build_config("preprocess.size=[16, 512]")
