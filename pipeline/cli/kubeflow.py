"""The `kubeflow` commands: those that manage runs through KFP's API, and those that use kubectl."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import yaml

from components.findings import format_count
from pipeline import process
from pipeline.cli.options import (
    OUTPUT_FILE,
    PATH,
    compose_options,
    config_options,
    json_option,
    load_cli_overrides,
    promotion_option,
    set_option,
)
from pipeline.cli.output import echo_json, echo_run_result, exit_with_status
from pipeline.config.overrides import ConfigOverrides
from trainer_module.errors import ConfigError, VisiongateError
from trainer_module.utils import console

if TYPE_CHECKING:
    from pipeline.runners.kubeflow.manifests import NamespaceSetup

image_option = click.option(
    "--image", required=True, envvar="VISIONGATE_IMAGE", show_envvar=True, help="Built from kubeflow/Containerfile."
)
namespace_option = click.option("--namespace", required=True, envvar="KFP_NAMESPACE", show_envvar=True)
connection_options = compose_options(
    click.option("--host", required=True, envvar="KF_PIPELINES_ENDPOINT", show_envvar=True, help="The API's URL."),
    namespace_option,
    click.option("--token", envvar="KFP_TOKEN", show_envvar=True, help="A bearer token. The variable is safer."),
)


@click.group("kubeflow")
def kubeflow_group() -> None:
    """Run the same pipeline on Kubeflow. Relative paths are resolved from kubeflow.mount_path."""


def _load_cluster_overrides(options: dict[str, Any]) -> ConfigOverrides:
    """Loads the config options, with relative paths and the default workspace under `kubeflow.mount_path`."""
    mount_path = Path(load_cli_overrides(**options).build_config().kubeflow.mount_path)
    overrides = load_cli_overrides(**options, base_directory=mount_path)
    if overrides.get_value("workspace"):
        return overrides
    return overrides.add_settings({"workspace": "workspace"}, mount_path)


@contextmanager
def _compile_temporary_spec(overrides: ConfigOverrides, image: str) -> Iterator[Path]:
    """Yields a temporary file with the pipeline's KFP spec, and discards library output for the block."""
    with process.capture_command_errors(None), tempfile.TemporaryDirectory() as directory:
        from pipeline.runners.kubeflow.compiler import compile_spec

        spec_file = Path(directory, "pipeline.yaml")
        compile_spec(overrides, image, spec_file)
        yield spec_file


def _connect_client(overrides: ConfigOverrides, host: str, namespace: str, token: str | None) -> Any:
    """Returns a context manager that yields a KubeflowClient."""
    from pipeline.runners.kubeflow.client import connect_to_kubeflow

    if not host.strip() or not namespace.strip():
        raise ConfigError("--host and --namespace must not be empty.")
    return connect_to_kubeflow(host, namespace, token, overrides.build_config())


@kubeflow_group.command("compile")
@config_options
@image_option
@click.option("--output", "output_file", type=OUTPUT_FILE, default="pipeline.yaml", metavar="FILE")
def compile_pipeline(image: str, output_file: Path, **options: Any) -> None:
    """Write the pipeline's KFP spec."""
    if options["file"] and output_file.exists() and os.path.samefile(options["file"], output_file):
        raise ConfigError(f"--output would overwrite the config {output_file}. Choose another name.")
    with _compile_temporary_spec(_load_cluster_overrides(options), image) as spec_file:
        output_file.write_bytes(spec_file.read_bytes())
    click.echo(f"Wrote {output_file}")


@kubeflow_group.command("run")
@config_options
@image_option
@connection_options
@click.option("--wait", is_flag=True, help="Show the progress, then the verdict, and exit as a local run would.")
@click.option("--timeout", "timeout_seconds", type=click.FloatRange(0), default=86400, help="Seconds to wait.")
@json_option
@promotion_option
def start_run(
    image: str,
    host: str,
    namespace: str,
    token: str | None,
    wait: bool,
    timeout_seconds: float,
    as_json: bool,
    require_promotion: bool,
    **options: Any,
) -> None:
    """Upload the pipeline and start one run."""
    if require_promotion and not wait:
        raise ConfigError("--require-promotion needs --wait.")
    overrides = _load_cluster_overrides(options)
    with (
        _compile_temporary_spec(overrides, image) as spec_file,
        _connect_client(overrides, host, namespace, token) as client,
    ):
        run_id = client.start_run(spec_file, overrides.build_config().kubeflow.service_account)
        run_url = f"{host.rstrip('/')}/#/runs/details/{run_id}"
        if wait:
            console.print_message(f"Waiting for run {run_id}: {run_url}")
            state, status = client.wait_for_run(run_id, timeout_seconds)
    if not wait and as_json:
        echo_json({"run_id": run_id, "url": run_url})
    elif not wait:
        click.echo(f"Run {run_id} started: {run_url}")
    elif status.result:
        if as_json:
            echo_json(status.result.model_dump(mode="json"))
        else:
            echo_run_result(status.result)
        if state != "SUCCEEDED" and not status.result.exit_code:
            raise VisiongateError(f"Run {run_id} ended as {state} after that. Its last task's log names the cause.")
        exit_with_status(status.result, require_promotion)
    else:
        error = VisiongateError(status.error or f"Run {run_id} ended as {state}, and no task's log has its result.")
        error.exit_code = status.exit_code or error.exit_code
        raise error


@kubeflow_group.command("schedule")
@config_options
@image_option
@connection_options
@click.option("--cron", required=True, help='Five fields, in UTC, such as "0 3 * * 1-5".')
def set_schedule(image: str, host: str, namespace: str, token: str | None, cron: str, **options: Any) -> None:
    """Create or replace this model's recurring run."""
    from pipeline.runners.kubeflow.cron import translate_cron

    overrides = _load_cluster_overrides(options)
    cron_expression, next_run_times = translate_cron(cron)
    with (
        _compile_temporary_spec(overrides, image) as spec_file,
        _connect_client(overrides, host, namespace, token) as client,
    ):
        action = client.set_schedule(spec_file, cron_expression, overrides.build_config().kubeflow.service_account)
    click.echo(f"Schedule {client.name} {action}. Next runs:")
    for run_time in next_run_times:
        click.echo(f"  {run_time:%a %Y-%m-%d %H:%M} UTC")


@kubeflow_group.command("unschedule")
@config_options
@connection_options
def delete_schedule(host: str, namespace: str, token: str | None, **options: Any) -> None:
    """Delete this model's recurring run."""
    overrides = _load_cluster_overrides(options)
    with process.capture_command_errors(None), _connect_client(overrides, host, namespace, token) as client:
        was_deleted = client.delete_schedules()
    click.echo(f"Removed the schedule {client.name}." if was_deleted else f"There is no schedule {client.name}.")


def _load_setup(image: str, namespace: str, options: dict[str, Any]) -> "NamespaceSetup":
    from pipeline.runners.kubeflow.manifests import NamespaceSetup

    return NamespaceSetup(_load_cluster_overrides(options).build_config(), image, namespace)


@kubeflow_group.command("install")
@config_options
@image_option
@namespace_option
@click.option("--volume-size", default="100Gi", show_default=True, help="For a new volume, as are the next two.")
@click.option("--storage-class", help="By default, the cluster's.")
@click.option("--access-mode", type=click.Choice(["ReadWriteMany", "ReadWriteOnce"]), default="ReadWriteMany")
@click.option("--allow-predictions", is_flag=True, help="In a Kubeflow profile, let any caller reach the service.")
@click.option("--render", is_flag=True, help="Print the manifests, without the database's password, and apply none.")
def install_namespace(
    image: str,
    namespace: str,
    volume_size: str,
    storage_class: str | None,
    access_mode: str,
    allow_predictions: bool,
    render: bool,
    **options: Any,
) -> None:
    """Create or update the volume, permissions and KServe runtime that this config needs."""
    from pipeline.runners.kubeflow.namespace import install_objects

    setup = _load_setup(image, namespace, options)
    volume_claim = setup.build_volume_claim(volume_size, storage_class, access_mode)
    if render:
        manifests = [volume_claim, *setup.list_initial_manifests(), *setup.list_manifests(allow_predictions)]
        click.echo(yaml.safe_dump_all(json.loads(json.dumps(manifests)), sort_keys=False), nl=False)  # No aliases.
        return
    for line in install_objects(setup, volume_claim, allow_predictions):
        click.echo(line)


@kubeflow_group.command("doctor")
@config_options
@image_option
@connection_options
def check_namespace(image: str, host: str, namespace: str, token: str | None, **options: Any) -> None:
    """Check the endpoint, account, permissions, image, volume and KServe. Exits with 1 if any has a problem."""
    with _compile_temporary_spec(_load_cluster_overrides(options), image):  # This validates the config's steps.
        from pipeline.runners.kubeflow.doctor import check_cluster

        results = list(check_cluster(_load_setup(image, namespace, options), host, token))
    for result in results:
        click.echo(f"{'ok' if result.passed else 'FAILED':<7}{result.name:<9}{result.message}")
    raise SystemExit(0 if all(result.passed for result in results) else 1)


@kubeflow_group.command("upload")
@click.argument("file", metavar="CONFIG.yaml", type=PATH)
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--to", "destination", metavar="DIR", help="A directory on the volume. By default, that of data.path.")
@set_option
@image_option
@namespace_option
def upload_data(source: Path, destination: str | None, image: str, namespace: str, **options: Any) -> None:
    """Copy a file, or a directory's contents, to the volume. It replaces files of the same name."""
    from components.data.sources.archives import ARCHIVE_SUFFIXES
    from components.data.sources.listing import is_container_file
    from pipeline.runners.kubeflow.namespace import upload_files

    setup = _load_setup(image, namespace, options)
    if destination is None:
        data_path = setup.config.data.path
        is_file = is_container_file(Path(data_path)) or data_path.lower().endswith(ARCHIVE_SUFFIXES)
        destination = os.path.dirname(data_path) if is_file else data_path
    else:
        destination = os.path.normpath(os.path.join(setup.config.kubeflow.mount_path, destination))
    click.echo(f"Copied {format_count(upload_files(setup, source, destination), 'file')} to {destination}.")


@kubeflow_group.command("exec")
@click.argument("file", metavar="CONFIG.yaml", type=PATH)
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True)
@set_option
@image_option
@namespace_option
def run_in_cluster(arguments: tuple[str, ...], image: str, namespace: str, **options: Any) -> None:
    """Run a visiongate command on the cluster's workspace, as in `exec CONFIG.yaml -- models list`."""
    from pipeline.runners.kubeflow.namespace import run_remote_command

    raise SystemExit(run_remote_command(_load_setup(image, namespace, options), arguments))
