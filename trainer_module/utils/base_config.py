"""The pydantic base classes of the config sections, and discriminated unions on the key `kind`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Union

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, create_model

Fraction = Annotated[float, Field(ge=0, le=1)]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]

# The pydantic error type for an unregistered `kind`. The error's context lists the valid kinds under "expected".
UNKNOWN_KIND_ERROR_TYPE = "unknown_kind"


class BaseConfig(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class TaggedConfig(BaseConfig):
    """A member of a discriminated union. A subclass declares only the keys that apply to its `kind`."""

    kind: str


ClassRegistry = Mapping[str, type[TaggedConfig]]


def build_tagged_union(
    get_registry: Callable[[], ClassRegistry],
    default_kind: str,
    validate_unused_key: Callable[[str, str, bool], None] | None = None,
) -> Any:
    """Returns a pydantic discriminated union in which the key `kind` selects the config class.

    A key that only other kinds declare is checked against its declared type and then dropped.

    Args:
        get_registry: Returns the class for each kind. Several kinds may have the same class.
        default_kind: The kind of a section that has no `kind` key.
        validate_unused_key: Called as `(kind, key, has_default_value)` for each dropped key. It raises ValueError to
            reject the key.
    """

    def select_tag(section: Any) -> str | None:
        # A scalar gets the default kind's tag, so that pydantic reports that it is not a mapping.
        kind = section["kind"] if isinstance(section, Mapping) else getattr(section, "kind", default_kind)
        config_class = get_registry().get(str(kind))
        return _format_tag(config_class) if config_class else None

    def normalize_section(section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        return _drop_unused_keys({"kind": default_kind, **section}, get_registry(), validate_unused_key)

    registry = get_registry()
    config_classes = dict.fromkeys(registry.values())
    members = tuple(Annotated[config_class, Tag(_format_tag(config_class))] for config_class in config_classes)
    discriminator = Discriminator(
        select_tag,
        custom_error_type=UNKNOWN_KIND_ERROR_TYPE,
        custom_error_message="kind must be one of {expected}",
        custom_error_context={"expected": ", ".join(map(repr, registry))},
    )
    return Annotated[Union[members], discriminator, BeforeValidator(normalize_section)]  # noqa: UP007


def _format_tag(config_class: type[TaggedConfig]) -> str:
    """Returns a label in the form that pydantic gives union members, which no config key has."""
    return f"kind[{config_class.__name__}]"


def _drop_unused_keys(
    section: dict[str, Any], registry: ClassRegistry, validate_unused_key: Callable[[str, str, bool], None] | None
) -> dict[str, Any]:
    """Returns `section` without the keys that only other kinds declare. Raises ValueError if one is invalid."""
    kind = str(section["kind"])
    if kind not in registry:
        return section  # The discriminator reports the unknown kind.
    unused_fields = {
        key: field
        for config_class in registry.values()
        for key, field in config_class.model_fields.items()
        if key in section and key not in registry[kind].model_fields
    }
    if not unused_fields:
        return section
    definitions: dict[str, Any] = {key: (field.annotation, field) for key, field in unused_fields.items()}
    unused_keys_class = create_model("UnusedKeys", __base__=BaseConfig, **definitions)
    unused_values = unused_keys_class(**{key: section[key] for key in unused_fields})
    if validate_unused_key:
        for key, value in unused_values:
            validate_unused_key(kind, key, value == unused_fields[key].default)
    return {key: value for key, value in section.items() if key not in unused_fields}
