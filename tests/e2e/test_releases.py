"""Holds, manual promotions, rollbacks and lost releases, through whole pipeline runs."""

import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from components.promotion.attempts import Attempt
from pipeline import check, load_config, run
from tests.helpers import run_cli, run_cli_json, write_digit_directories
from trainer_module.errors import VisiongateError

LONGER_TRAINING = {"train.epochs": 8, "train.learning_rate": 0.003}
REQUIRE_APPROVAL = {"gate.require_approval": True}
UNSEEDED_BUILDER = """
import keras, secrets

def build(shape, class_count):
    initializer = keras.initializers.RandomNormal(stddev=0.1, seed=secrets.randbelow(1 << 30))
    dense = keras.layers.Dense(class_count, kernel_initializer=initializer)
    return keras.Sequential([keras.Input(shape), keras.layers.Flatten(), dense])
"""


@pytest.fixture(scope="module")
def held_run(first_run, tmp_path_factory):
    """The first run's project after a second run, whose better model is held for approval."""
    root = shutil.copytree(first_run.root, tmp_path_factory.mktemp("held") / "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        return SimpleNamespace(root=root, result=run_pipeline(LONGER_TRAINING | REQUIRE_APPROVAL))


@pytest.fixture
def project(held_run, tmp_path, monkeypatch):
    """A copy of `held_run` as the working directory. A run with LONGER_TRAINING reuses its trained model."""
    root = shutil.copytree(held_run.root, tmp_path / "project")
    monkeypatch.chdir(root)
    return root


def run_pipeline(overrides=None, **settings):
    return run(load_config("config.yaml", overrides or {}, **settings))


def parse_printed_command(text):
    """Returns the arguments of the first `visiongate ...` command in `text`."""
    return shlex.split(re.search("`visiongate (.*?)`", text)[1])


def list_release_states(*options):
    return [row["state"] for row in run_cli_json("models", "list", *options)]


def load_verdict(project, result):
    return Attempt.load(project / "workspace/runs" / result.run_id).record.evaluation.verdict


def get_model_mtimes(project):
    """Returns a value that changes whenever Trainer writes a model."""
    graph_files = project.glob("workspace/artifacts/Trainer/model/*/*/saved_model.pb")
    return {file: file.stat().st_mtime_ns for file in graph_files}


def resize_images(project, *save_arguments, **save_options):
    for file in project.glob("images/*/*"):
        Image.open(file).resize((16, 16)).save(file, *save_arguments, **save_options)


def test_rollback_refuses_damaged_version_and_holds_candidates_until_promotion(project):
    assert run_cli_json("models", "promote", "--reason=checked")["version"] == 2
    weights_file = next(project.glob("workspace/serving/classifier/1/variables/*.data*"))
    original_weights = weights_file.read_bytes()
    weights_file.write_bytes(original_weights[:1000])
    assert weights_file.name in run_cli("models", "rollback", code=1).stderr
    assert list_release_states() == ["damaged", "serving"]

    weights_file.write_bytes(original_weights)
    next(project.glob("workspace/serving/classifier/2/variables/*.data*")).write_bytes(b"")
    assert "classifier/2/variables" in run_cli("predict", "images/digit0", code=1).stderr
    assert run_cli_json("models", "rollback")["restored_from"] == 1

    result = run_pipeline(LONGER_TRAINING)
    assert (result.status, result.version) == ("held", 3)
    assert run_cli_json(*parse_printed_command(result.next_step), cwd=project.parent)["version"] == 4


def test_run_refuses_emptied_serving_directory_until_reset(project):
    shutil.rmtree("workspace/serving")
    with pytest.raises(VisiongateError, match="has seen version 1") as error_info:
        run_pipeline(LONGER_TRAINING)
    assert not (project / "workspace/serving").exists()
    run_cli(*parse_printed_command(str(error_info.value)), cwd=project.parent)
    result = run_pipeline(LONGER_TRAINING)
    assert (result.status, result.version) == ("promoted", 1)


def test_promote_uses_serving_directory_of_run_after_workspace_moves(project):
    shutil.rmtree("workspace/serving")
    result = run_pipeline(LONGER_TRAINING | REQUIRE_APPROVAL, serving_dir="workspace/live models")
    assert (result.status, result.version) == ("held", None)
    workspace = (project / "workspace").rename(project / "moved")
    promote_command = [*parse_printed_command(result.next_step)[:-1], workspace]
    assert run_cli_json(*promote_command, cwd=project.parent)["version"] == 1
    release_directories = [path.parent for path in project.rglob("assets.extra") if "artifacts" not in path.parts]
    assert release_directories == [workspace / "live models/classifier/1"]
    assert list_release_states("--workspace", workspace) == ["serving"]
    assert len(run_cli_json("predict", "images/digit0", "--workspace", workspace)) > 100


def test_promote_releases_candidate_of_unchanged_run_after_clean(project, held_run):
    # Without the held attempt, only the unchanged run protects the model from `clean`.
    shutil.rmtree(project / "workspace/runs" / held_run.result.run_id)
    rejected_settings = LONGER_TRAINING | {"gate.min_accuracy": 1}
    first_result = run_pipeline(rejected_settings)
    run_pipeline({"train.learning_rate": 1e-6})
    assert run_pipeline(rejected_settings).status == "unchanged"
    run_cli("clean")
    record = run_cli_json("models", "promote", "--reason=checked")
    assert record["evaluation"]["metrics"]["accuracy"] == first_result.test_accuracy


def test_retrained_model_with_same_id_is_scored_again(project, monkeypatch):
    (project / "unseeded.py").write_text(UNSEEDED_BUILDER)
    monkeypatch.syspath_prepend(project)
    settings = LONGER_TRAINING | {"name": "custom", "model": {"kind": "custom", "builder": "unseeded:build"}}
    assert run_pipeline(settings | {"gate.min_accuracy": 1}).status == "rejected"
    shutil.rmtree(project / "workspace/artifacts/Trainer")
    # The smoke test would fail if the gate had reused the predictions of the deleted weights.
    assert run_pipeline(settings).status == "promoted"


def test_reencoded_data_gets_same_verdict_without_workspace(project, held_run):
    (project / "workspace/serving").rename(project / "prod")
    shutil.rmtree(project / "workspace")
    champion_accuracy = run_cli_json("models", "list", "--serving-dir=prod")[0]["test_accuracy"]
    assert (held_run.result.status, held_run.result.serving_accuracy) == ("held", champion_accuracy)
    resize_images(project, "JPEG", quality=95)
    result = run_pipeline(LONGER_TRAINING | REQUIRE_APPROVAL, serving_dir="prod")
    assert (result.status, result.counts) == ("held", held_run.result.counts)
    assert load_verdict(project, result).left_out == 0
    assert result.serving_accuracy == pytest.approx(champion_accuracy, abs=0.05)


def test_gate_excludes_learned_images_after_return_to_cached_data(project):
    shutil.copytree(project / "images", project / "original")
    check(load_config("config.yaml", data="original", name="reverted"))
    resize_images(project)
    assert run_pipeline(data="images", name="reverted").status == "promoted"
    result = run_pipeline({"data.test_share": 0.5}, data="original", name="reverted")
    assert load_verdict(project, result).left_out == pytest.approx(0.6 * result.counts["test"], abs=8)


def publish_competing_release() -> None:
    shutil.copytree("workspace/serving/classifier/1", "workspace/serving/classifier/2")


def test_run_that_loses_version_race_is_inconclusive(project):
    from tfx.dsl.component.experimental.decorators import component

    component_class = component(publish_competing_release)

    def add_competing_node(nodes):
        competing_node = component_class()
        competing_node.add_upstream_node(nodes["Evaluator"])
        nodes["Pusher"].add_upstream_node(competing_node)
        return [competing_node]

    result = run(load_config("config.yaml", LONGER_TRAINING), add_competing_node)
    assert (result.status, result.version) == ("inconclusive", 2)
    assert "promote" not in result.next_step
    assert "Run again" in result.next_step


def test_metrics_exclude_images_that_warm_start_learned(project):
    result = run_pipeline(LONGER_TRAINING | {"train.warm_start": True, "data.test_share": 0.6})
    assert result.status == "promoted"
    evaluation = run_cli_json("models", "show")["evaluation"]
    metrics = evaluation["metrics"]
    verdict = evaluation["verdict"]
    assert verdict["left_out"] > 400
    assert metrics["images"] == verdict["overall"]["images"] == result.counts["test"] - verdict["left_out"]
    assert sum(row["images"] for row in metrics["classes"]) == metrics["images"]
    assert result.test_accuracy == pytest.approx(verdict["overall"]["candidate"])


def test_changed_test_split_is_gated_without_retraining(project):
    class_names = ["a", "b", "c"]
    settings = LONGER_TRAINING | {"name": "split", "data": "split"}
    write_digit_directories(project / "split/train", class_names, stop=900)
    write_digit_directories(project / "split/test", class_names, 900, 905)
    assert run_pipeline(settings).status == "inconclusive"
    model_mtimes = get_model_mtimes(project)
    assert model_mtimes

    write_digit_directories(project / "split/test", class_names, 905, 1300)
    promoted_result = run_pipeline(settings)
    assert promoted_result.status == "promoted"

    for file in sorted(project.glob("split/test/a/*"))[:20]:
        file.rename(project / "split/test/b" / file.name)
    relabeled_result = run_pipeline(settings)
    assert relabeled_result.status == "unchanged"
    assert relabeled_result.test_accuracy < promoted_result.test_accuracy - 0.1
    assert run_pipeline(settings).test_accuracy == relabeled_result.test_accuracy
    assert get_model_mtimes(project).items() <= model_mtimes.items()
