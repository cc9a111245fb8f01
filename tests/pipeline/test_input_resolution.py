import importlib

from tfx.orchestration import metadata
from tfx.orchestration.portable.input_resolution import channel_resolver
from tfx.orchestration.portable.mlmd import context_lib, execution_lib
from tfx.proto.orchestration.pipeline_pb2 import InputSpec
from tfx.types import standard_artifacts


def get_context_names(node_id, run_index):
    return {"pipeline": "model", "pipeline_run": f"run-{run_index}", "node": node_id}


def add_execution(metadata_handle, node_id, run_index):
    contexts = [
        context_lib.register_context_if_not_exists(metadata_handle, type_name, name)
        for type_name, name in get_context_names(node_id, run_index).items()
    ]
    execution_type = execution_lib.metadata_store_pb2.ExecutionType(name=node_id)
    execution = execution_lib.prepare_execution(metadata_handle, execution_type, "COMPLETE")
    model = standard_artifacts.Model()
    model.uri = f"{node_id}/{run_index}"
    model.mlmd_artifact.state = model.mlmd_artifact.LIVE
    execution_lib.put_execution(metadata_handle, execution, contexts, output_artifacts={"model": [model]})


def test_input_resolution_reads_only_executions_of_one_run(tmp_path, monkeypatch):
    importlib.import_module("pipeline.graph")  # This patches the resolver.
    connection_config = metadata.sqlite_metadata_connection_config(str(tmp_path / "metadata.db"))
    with metadata.Metadata(connection_config) as metadata_handle:
        for run_index in range(5):
            add_execution(metadata_handle, "Trainer", run_index)
            add_execution(metadata_handle, "Other", run_index)

        loaded_executions = []
        original_call = metadata_handle.store._call

        def record_call(method_name, request, response):
            original_call(method_name, request, response)
            loaded_executions.extend(getattr(response, "executions", []))

        monkeypatch.setattr(metadata_handle.store, "_call", record_call)
        context_queries = [
            {"type": {"name": type_name}, "name": {"field_value": {"string_value": name}}}
            for type_name, name in get_context_names("Trainer", 3).items()
        ]
        channel = InputSpec.Channel(context_queries=context_queries, artifact_query={"type": {"name": "Model"}})
        artifacts = channel_resolver.resolve_single_channel(metadata_handle, channel)
    assert [artifact.uri for artifact in artifacts] == ["Trainer/3"]
    assert len(loaded_executions) == 2
