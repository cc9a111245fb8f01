"""Finds a model's registry, in an explicit serving directory or in those that its runs used, and resolves run ids."""

from components.findings import format_truncated_list
from components.registry.registry import Registry
from components.registry.store import create_release_store
from components.storage.buckets import StoragePath
from components.storage.run_store import RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, RESULT_FILE_NAME, Workspace
from trainer_module.errors import ConfigError
from trainer_module.utils import console


class NoReleaseError(ConfigError):
    """No serving directory has a release of the requested model."""


def list_registries(workspace: Workspace, serving_dir: StoragePath | None) -> dict[str, list[Registry]]:
    """Returns each model's registries by model name, with the most recently used last. A registry may be empty.

    If `serving_dir` is None, it covers the workspace's default serving directory and those that its runs used.
    """
    children = map(Registry, create_release_store(serving_dir or workspace.serving).list_children())
    registries_by_name = {registry.name: [registry] for registry in children if registry.list_versions()}
    if serving_dir is None:
        for name, directories in RunStore(workspace).list_serving_dirs().items():
            used_registries = [Registry(directory / name) for directory in directories]
            unused_registries = [
                registry for registry in registries_by_name.get(name, []) if registry not in used_registries
            ]
            registries_by_name[name] = unused_registries + used_registries
    return registries_by_name


def find_registry(
    workspace: Workspace, serving_dir: StoragePath | None, name: str | None, require_unambiguous: bool = False
) -> Registry:
    """Returns the most recently used registry of the model `name`, or of the only model that has a release.

    Args:
        require_unambiguous: Refuse a model that has releases in several serving directories, and a registry that
            belongs to the workspace that this one was copied from. For commands that change what is serving.

    Raises:
        NoReleaseError: The model has no release.
        ConfigError: The user must select a model or a serving directory.
    """
    registries_by_name = list_registries(workspace, serving_dir)
    nonempty_by_name: dict[str, list[Registry]] = {}
    for model_name, registries in registries_by_name.items():
        nonempty_registries = [registry for registry in registries if registry.list_versions()]
        if nonempty_registries:
            nonempty_by_name[model_name] = nonempty_registries
    if not nonempty_by_name or (name in registries_by_name and name not in nonempty_by_name):
        searched_directories = {
            str(registries[-1].serving_dir)
            for model_name, registries in registries_by_name.items()
            if name in (None, model_name)
        }
        location = " or ".join(sorted(searched_directories)) or serving_dir or workspace.serving
        raise NoReleaseError(
            f"No model has been promoted to {location}.",
            remedy="If one should be there, check --workspace and --serving-dir.",
        )

    if name is None and len(nonempty_by_name) == 1:
        (name,) = nonempty_by_name
    if name not in nonempty_by_name:
        model_names = ", ".join(nonempty_by_name)
        raise ConfigError(f"Choose a model with --name: {serving_dir or workspace.root} has {model_names}.")

    registries = nonempty_by_name[name]
    if len(registries) > 1:
        directories = " and ".join(str(registry.serving_dir) for registry in registries)
        message = f"{name} has releases in {directories}."
        if require_unambiguous:
            raise ConfigError(message, remedy="Choose one with --serving-dir.")
        console.print_message(f"{message} Using the last one; select another with --serving-dir.")
    if require_unambiguous and serving_dir is None:
        reject_inherited_registry(workspace, registries[-1])
    return registries[-1]


def reject_inherited_registry(workspace: Workspace, registry: Registry) -> None:
    """Raises ConfigError if `workspace` is a copy, and `registry` belongs to the original workspace."""
    if RunStore(workspace).belongs_to_original_workspace(registry.serving_dir):
        raise ConfigError(
            f"{workspace.root} is a copy of a workspace that serves from {registry.serving_dir}.",
            remedy="Give --serving-dir to select the serving directory explicitly.",
        )


def resolve_run_id(workspace: Workspace, partial_id: str) -> str:
    """Returns the id of the one finished run that equals, starts with or ends with `partial_id`.

    Raises ConfigError if no run or several runs match.
    """
    run_ids = sorted(file.parent.name for file in workspace.runs.glob(f"*/{RESULT_FILE_NAME}"))
    if partial_id in run_ids:
        return partial_id
    matches = [run_id for run_id in run_ids if run_id.startswith(partial_id) or run_id.endswith(partial_id)]
    if len(matches) == 1:
        return matches[0]
    remedy = f"`{workspace.format_command('runs list')}` lists them."
    if matches:
        raise ConfigError(f"{partial_id} could be {format_truncated_list(matches)}.", remedy=remedy)
    raise ConfigError(f"{partial_id} is no finished run in {workspace.root}.", remedy=remedy)


def resolve_candidate_run_id(workspace: Workspace, partial_id: str | None) -> str | None:
    """Like `resolve_run_id`, but passes through None, and the full id of a run that failed after its verdict."""
    if partial_id is None or (workspace.get_run_directory(partial_id) / ATTEMPT_FILE_NAME).exists():
        return partial_id
    return resolve_run_id(workspace, partial_id)
