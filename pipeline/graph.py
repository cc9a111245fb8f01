"""Defines the TFX graph, which is the same for every runner."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Iterable

from components.patches import build_worker_beam_args, patch_channel_resolver

# isort: split
from tfx.components.schema_gen.component import SchemaGen
from tfx.dsl.compiler.constants import PIPELINE_RUN_ID_PARAMETER_NAME
from tfx.dsl.components.base.base_node import BaseNode
from tfx.orchestration.data_types import RuntimeParameter
from tfx.orchestration.pipeline import Pipeline

from components.beam_map import uses_dask_runner
from components.data.sources.label_values import depends_on_declaration
from components.nodes.champion import Champion
from components.nodes.data_gate import DataGate
from components.nodes.evaluator import Evaluator
from components.nodes.example_validator import ExampleValidator
from components.nodes.image_audit import ImageAudit
from components.nodes.ingest import Ingest
from components.nodes.label_audit import LabelAudit
from components.nodes.ledger import Ledger
from components.nodes.pusher import Pusher
from components.nodes.report import Report
from components.nodes.scorer import Scorer
from components.nodes.statistics_gen import StatisticsGen
from components.nodes.trainer import Trainer
from components.nodes.transform import Transform
from components.nodes.tuner import Tuner, add_recipe_input
from components.storage.code_digest import compute_code_digest
from components.storage.metadata_store import build_connection_config
from components.storage.run_store import RunMetadata
from components.storage.workspace import Workspace
from pipeline.config.builder import SEARCH_RECIPE
from pipeline.config.schema import Config
from pipeline.config.search_space import build_search_space
from trainer_module.errors import ConfigError
from trainer_module.input.config import WORKING_SIDE

patch_channel_resolver()

# Takes the graph's nodes by id, and the config if it has a parameter named `config`. Returns additional nodes.
Extension = Callable[..., Iterable[BaseNode]]

# Each node gets only the keys of the `data` section that affect it, because its parameters are part of its cache key.
_INGEST_KEYS = {"path", "mirror", "columns", "exclude", "class_depth", "levels", "class_map"}
_AUDIT_KEYS = {"path", "test_share", "validation_share", "group_by", "class_map"}
# These modules, with all that they import, key the cache of the data steps.
DATA_MODULES = (
    "components.data.sources.listing",
    "components.data.ingest.ingest",
    "components.data.audit",
    "components.data.validation.drift",
)


def build_pipeline(config: Config, extend: Extension | None = None, run_id: str | None = None) -> Pipeline:
    """Creates the workspace, and returns the graph for `config` with any nodes that `extend` adds.

    `extend` defaults to the function that `config.extend` names, and `run_id` to the id that the TFX runner chooses.
    """
    Workspace(config.workspace).create()
    return define_pipeline(config, extend, run_id)


def define_pipeline(config: Config, extend: Extension | None = None, run_id: str | None = None) -> Pipeline:
    """Returns the graph as `build_pipeline` does, without accessing paths that may exist only on a cluster."""
    workspace = Workspace(config.workspace)
    run_id_parameter = run_id or RuntimeParameter(PIPELINE_RUN_ID_PARAMETER_NAME, ptype=str)
    data_nodes = _create_data_nodes(config, run_id_parameter)
    nodes = data_nodes + _create_model_nodes(config, run_id_parameter, _index_by_id(data_nodes))

    extend = extend or _import_extension(config.extend)
    if extend:
        keyword_arguments = {"config": config} if "config" in inspect.signature(extend).parameters else {}
        nodes += extend(_index_by_id(nodes), **keyword_arguments)
    return Pipeline(
        pipeline_name=config.name,
        pipeline_root=str(workspace.artifacts),
        components=nodes,
        enable_cache=True,
        metadata_connection_config=build_connection_config(workspace, config.mysql),
        beam_pipeline_args=_get_non_dask_beam_args(config),
    )


def build_run_metadata(config: Config, run_id: str) -> RunMetadata:
    """Returns the content of run.json, from which later commands find the run's registry and metadata store."""
    return RunMetadata(
        id=run_id,
        name=config.name,
        serving_dir=Workspace(config.workspace).make_relative_path(config.registry.parent),
        workspace=config.workspace,
        mysql=config.mysql,
        deploy=config.deployment,
        prune=config.prune,
    )


def _create_data_nodes(config: Config, run_id: str | RuntimeParameter) -> list[BaseNode]:
    """Returns the nodes up to DataGate."""
    workspace = Workspace(config.workspace)
    ledger_directory = str(workspace.get_ledger_directory(config.name))
    code_digest = compute_code_digest(*DATA_MODULES)
    audit_config = config.data.model_dump_json(include=_AUDIT_KEYS)
    # The other entries of the class map do not affect Ingest, and must not invalidate its cache.
    declared_classes = {name: name for name in config.data.class_map if depends_on_declaration(name)}

    champion = Champion(
        registry_directory=str(config.registry),
        workspace_directory=str(workspace.root),
        run_id=run_id,
        run_metadata=build_run_metadata(config, "").model_dump_json(exclude={"id", "started"}),
    )
    ingest = Ingest(
        data_config=config.data.model_copy(update={"class_map": declared_classes}).model_dump_json(
            include=_INGEST_KEYS
        ),
        workspace_directory=str(workspace.root),
        registry_directory=str(config.registry),
        short_side=max(WORKING_SIDE, *config.preprocess.decoded_shape),
        beam_args=json.dumps(build_worker_beam_args(config.beam_args)),
        code_digest=code_digest,
    )
    ledger = Ledger(images=ingest.outputs["images"], ledger_directory=ledger_directory, data_config=audit_config)
    ledger.add_upstream_node(champion)  # Its driver reads Champion's output from ML Metadata.
    image_audit = ImageAudit(
        images=ingest.outputs["images"],
        ledger=ledger.outputs["ledger"],
        data_config=audit_config,
        ledger_directory=ledger_directory,
        code_digest=code_digest,
    )
    examples = image_audit.outputs["examples"]
    statistics_gen = StatisticsGen(examples)
    schema_gen = SchemaGen(statistics_gen.outputs["statistics"], exclude_splits=["validation", "test"])
    example_validator = ExampleValidator(
        examples=examples,
        statistics=statistics_gen.outputs["statistics"],
        schema=schema_gen.outputs["schema"],
        champion=champion.outputs["model"],
        data_config=config.data.model_dump_json(),
    )
    data_gate = DataGate(
        examples=examples,
        anomalies=example_validator.outputs["anomalies"],
        champion=champion.outputs["model"],
        data_config=config.data.model_dump_json(),
    )
    return [ingest, ledger, image_audit, statistics_gen, schema_gen, champion, example_validator, data_gate]


def _create_model_nodes(
    config: Config, run_id: str | RuntimeParameter, data_nodes: dict[str, BaseNode]
) -> list[BaseNode]:
    """Returns the nodes from Tuner to Report."""
    workspace = Workspace(config.workspace)
    beam_args = build_worker_beam_args(config.beam_args)
    examples = data_nodes["ImageAudit"].outputs["examples"]
    schema = data_nodes["SchemaGen"].outputs["schema"]
    champion = data_nodes["Champion"].outputs["model"]
    data_blessing = data_nodes["DataGate"].outputs["blessing"]

    transform = Transform(examples, schema, config)
    transform.add_upstream_node(data_nodes["DataGate"])
    transform_graph = transform.outputs["transform_graph"]
    trainer = Trainer(examples, transform_graph, champion, config, config.gate, workspace, beam_args)
    model = trainer.outputs["model"]
    tuners = []
    recipe_inputs = {}
    if config.recipe == SEARCH_RECIPE:
        tuner = Tuner(
            examples=examples,
            prior_attempts=data_nodes["Champion"].outputs["rivals"],
            search_space=build_search_space(config).model_dump_json(),
            cache_directory=str(workspace.caches),
        )
        tuner.add_upstream_node(data_nodes["DataGate"])
        tuners.append(tuner)
        recipe_inputs["recipe"] = tuner.outputs["recipe"]
        for node in (transform, trainer):
            add_recipe_input(node, tuner.outputs["recipe"])
    scorer = Scorer(
        examples=examples,
        model=model,
        champion=champion,
        prior_attempts=data_nodes["Champion"].outputs["rivals"],
        cache_directory=str(workspace.caches),
        beam_args=json.dumps(beam_args),
    )
    label_audit = LabelAudit(examples=examples, model=model, predictions=scorer.outputs["predictions"])
    evaluator = Evaluator(
        examples=examples,
        model=model,
        predictions=scorer.outputs["predictions"],
        champion=champion,
        champion_predictions=scorer.outputs["champion_predictions"],
        champion_arrivals=scorer.outputs["champion_arrivals"],
        data_blessing=data_blessing,
        prior_attempts=data_nodes["Champion"].outputs["rivals"],
        ledger=data_nodes["ImageAudit"].outputs["new_ledger"],
        schema=schema,
        statistics=data_nodes["StatisticsGen"].outputs["statistics"],
        recorded_config=json.dumps(config.dump_recorded_config()),
        beam_args=json.dumps(_get_non_dask_beam_args(config)),
        run_id=run_id,
        workspace_directory=str(workspace.root),
        **recipe_inputs,
    )
    pusher = Pusher(
        model=model,
        blessing=evaluator.outputs["blessing"],
        evaluation=evaluator.outputs["evaluation"],
        champion=champion,
        registry_directory=str(config.registry),
        workspace_directory=str(workspace.root),
        deployment=config.deployment.model_dump_json() if config.deployment else "",
    )
    report = Report(
        data_blessing=data_blessing,
        examples=examples,
        model=model,
        model_run=trainer.outputs["model_run"],
        predictions=scorer.outputs["predictions"],
        champion_predictions=scorer.outputs["champion_predictions"],
        suspects=label_audit.outputs["suspects"],
        pushed_model=pusher.outputs["pushed_model"],
        workspace_directory=str(workspace.root),
        serving_directory=str(config.registry.parent),
        data_path=config.data.path,
    )
    return [*tuners, transform, trainer, scorer, label_audit, evaluator, pusher, report]


def _index_by_id(nodes: list[BaseNode]) -> dict[str, BaseNode]:
    return {node.id: node for node in nodes}


def _get_non_dask_beam_args(config: Config) -> list[str]:
    """Returns the Beam options for Transform and TFMA.

    Dask's runner cannot run their graphs, and they read only a few numbers per image, so they then run locally.
    """
    return [] if uses_dask_runner(config.beam_args) else build_worker_beam_args(config.beam_args)


def _import_extension(import_path: str | None) -> Extension | None:
    if not import_path:
        return None
    try:
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"extend: cannot import {import_path}: {error}") from error
