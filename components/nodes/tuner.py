"""Tuner: chooses the settings of `recipe: auto`, which Transform and Trainer then use. Other recipes have no Tuner."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.dsl.components.base.base_component import BaseComponent
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import BaseChannel, standard_artifacts
from tfx.types.component_spec import ChannelParameter

from components.candidate.search.choice_store import ChosenRecipe, find_search_reason
from components.candidate.search.config import SearchSpace
from components.examples import Examples
from components.nodes.artifacts import PriorAttemptsArtifact, Recipe
from components.nodes.drivers import Driver, build_driver_output, build_if_missing
from components.promotion.attempts import PriorAttempts
from components.storage.checksums import compute_digest
from components.storage.code_digest import compute_code_digest
from trainer_module.config import TrainingSettings
from trainer_module.utils import console

_RECIPE_KEY = "recipe"
_SEARCH_MODULE = "components.candidate.search.search"


@component
def Tuner(
    examples: InputArtifact[standard_artifacts.Examples],
    prior_attempts: InputArtifact[PriorAttemptsArtifact],
    recipe: OutputArtifact[Recipe],
    search_space: Parameter[str],
    cache_directory: Parameter[str],
    search_reason: Parameter[str] = "",
) -> None:
    """Writes a ChosenRecipe to `recipe`: the choice in `prior_attempts`, unless the driver sets a `search_reason`."""
    space = SearchSpace.model_validate_json(search_space)

    def write_recipe() -> None:
        choice = PriorAttempts.load(Path(prior_attempts.uri)).recipe_choice
        if search_reason or choice is None:
            from components.candidate.search.search import search_recipes  # It imports Keras.

            console.print_message(f"  Searching for a recipe, because {search_reason}.")
            incumbent = choice.candidate if choice and choice.is_complete else None
            choice = search_recipes(space, Examples(examples.uri), Path(cache_directory), incumbent)
        ChosenRecipe(choice=choice, settings=space.build_settings(choice.candidate)).save(Path(recipe.uri))

    build_if_missing([recipe], write_recipe)
    candidate = ChosenRecipe.load(Path(recipe.uri)).choice.candidate
    verb = "Chose" if search_reason else "Keeping the earlier choice,"
    console.print_message(f"  {verb} {candidate.name}: {candidate.format_options()}")


class TunerDriver(Driver):
    """Decides whether to search, and names the output by what determines it, so that a resumed run reuses it."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        (examples,) = execution_info.input_dict["examples"]
        (prior_attempts,) = execution_info.input_dict["prior_attempts"]
        search_space = execution_info.exec_properties["search_space"]
        previous_choice = PriorAttempts.load(Path(prior_attempts.uri)).recipe_choice
        data = Examples(examples.uri).summary()
        reason = find_search_reason(previous_choice, data, SearchSpace.model_validate_json(search_space))
        if reason or previous_choice is None:
            output_name = compute_digest(search_space, data.training_digest, compute_code_digest(_SEARCH_MODULE))
        else:
            output_name = compute_digest(search_space, previous_choice.model_dump_json())
        return build_driver_output(execution_info, {"recipe": output_name}, search_reason=reason or "")


Tuner.DRIVER_CLASS = TunerDriver


def add_recipe_input(node: BaseComponent, recipe: BaseChannel) -> None:
    """Gives `node` Tuner's output as a further input. TFX's own components take only the inputs of their specs."""
    spec_class = type(node.spec)
    inputs = {**spec_class.INPUTS, _RECIPE_KEY: ChannelParameter(type=Recipe)}
    node.spec.__class__ = type(spec_class.__name__, (spec_class,), {"INPUTS": inputs})
    node.inputs[_RECIPE_KEY] = recipe


def read_chosen_settings(execution_info: ExecutionInfo) -> TrainingSettings | None:
    """Returns the settings in the input that `add_recipe_input` added, or None if the node has none."""
    artifacts = execution_info.input_dict.get(_RECIPE_KEY)
    return ChosenRecipe.load(Path(artifacts[0].uri)).settings if artifacts else None
