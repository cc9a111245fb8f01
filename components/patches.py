"""Process-wide patches to Beam and TFX. Import this module before Beam runs, or TFDV or TFMA is imported.

Each patch names the library version that needs it. A workaround for a single call stays beside that call. Pillow's
patches are in data/images/codec.py, because ingest workers and the server need them without importing TFX.
"""

from typing import Any

import tfx  # noqa: F401  # TFDV 1.16.1 and TFMA 0.52 import a module that tfx-bsl 1.21 removed, and TFX stubs it.
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.transforms.environments import SubprocessSDKEnvironment

# Beam 2.79's default runner downloads Prism at run time, and TFX 1.21's BeamDagRunner takes no options.
StandardOptions.DEFAULT_RUNNER = "FnApiRunner"

# Workers must also import TFX before TFDV, and Beam 2.79's local worker processes ignore --beam_plugins.
_WORKER_MODULE = "apache_beam.runners.worker.sdk_worker_main"
_WORKER_ARGUMENTS = f"""-c 'import tfx, runpy; runpy.run_module("{_WORKER_MODULE}", run_name="__main__")'"""
_original_from_command_string = SubprocessSDKEnvironment.from_command_string


def _create_worker_environment(command_string: str) -> SubprocessSDKEnvironment:
    return _original_from_command_string(command_string.replace(f"-m {_WORKER_MODULE}", _WORKER_ARGUMENTS))


SubprocessSDKEnvironment.from_command_string = _create_worker_environment


def patch_channel_resolver() -> None:
    """Makes TFX resolve each input from the executions of one run.

    TFX 1.21 reads every execution that the pipeline has ever had, for each input of each node: 3 s per input after
    1,000 runs. The import is local because only a process that builds the graph needs TFX's orchestration.
    """
    from tfx.orchestration.portable.input_resolution import channel_resolver

    # ML Metadata 1.21 has no filter queries, so each execution's contexts are read, once for each state of it.
    context_ids_by_execution: dict[tuple[int, ...], set[int]] = {}

    def get_context_ids(store: Any, execution: Any) -> set[int]:
        key = (execution.id, execution.create_time_since_epoch, execution.last_update_time_since_epoch)
        if key not in context_ids_by_execution:
            context_ids_by_execution[key] = {context.id for context in store.get_contexts_by_execution(execution.id)}
        return context_ids_by_execution[key]

    def get_executions(store: Any, contexts: list[Any]) -> list[Any]:
        if not contexts:
            return []
        context_ids = {context.id for context in contexts}
        executions = store.get_executions_by_context(max(context_ids))  # The newest context is normally the run's.
        return [execution for execution in executions if context_ids <= get_context_ids(store, execution)]

    channel_resolver._get_executions_by_all_contexts = get_executions


def build_worker_beam_args(beam_args: list[str]) -> list[str]:
    """Returns the user's `beam_args`, with the options that TFX's components need to run on workers."""
    if not beam_args:
        return []
    worker_args = [*beam_args, "--beam_plugins=tfx"]
    # Given any option, TFX 1.21 builds a source distribution of itself in every component, unless an image is named.
    if not any(argument.startswith("--sdk_container_image") for argument in beam_args):
        worker_args.append("--sdk_container_image=unused")
    return worker_args
