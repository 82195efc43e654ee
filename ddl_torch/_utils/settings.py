"""Conversion of values from configs, command lines and checkpoints to validated dataclasses."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ddl_torch.errors import InputError

# Names that the literature and other toolkits use for our methods.
_SYNONYMS = {
    "fdk": "fbp",
    "cgls": "cg",
    "cg_sense": "sense",
    "pics": "l1_espirit",
    "ksvd": "dictionary",
}


def create_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Create the error for an unknown name, with a synonym, a close match or all choices.

    Args:
        kind: What the name identifies, such as "method".
        name: The unknown name.
        known_names: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    known_names = sorted(set(known_names))
    if (synonym := _SYNONYMS.get(str(name).lower())) in known_names:
        return InputError(f"Unknown {kind} '{name}'; it is called {synonym} here.")
    close_matches = difflib.get_close_matches(str(name), known_names, n=1)
    hint = (
        f"did you mean {close_matches[0]}?"
        if close_matches
        else f"choose from {', '.join(known_names)}."
    )
    return InputError(f"Unknown {kind} '{name}'; {hint if known_names else 'there are none.'}")


def require_known(kind: str, names: Iterable[object], known_names: Iterable[str]) -> None:
    """Raise `InputError` for the first of `names` that is not among `known_names`.

    Args:
        kind: What the names identify, such as "method".
        names: The names to check.
        known_names: The valid names.
    """
    known_names = list(known_names)
    for name in names:
        if name not in known_names:
            raise create_unknown_name_error(kind, name, known_names)


def list_field_names(cls: type) -> list[str]:
    """List the field names of a dataclass.

    Args:
        cls: The dataclass.
    """
    return [field.name for field in dataclasses.fields(cls)]


def build_settings[T](cls: type[T], values: Mapping[str, Any], owner: str) -> T:
    """Build `cls(**values)` after checking each key and the type of its value.

    Args:
        cls: A dataclass.
        values: Field values by name. A float such as 1e4 is accepted for an integer field.
        owner: The name of the method or config group, for error messages.

    Returns:
        The instance.

    Raises:
        InputError: A key is unknown, or a value has the wrong type.
    """
    require_known(f"{owner} setting", values, list_field_names(cls))
    hints, validated_values = get_type_hints(cls), {}
    for key, value in values.items():
        validated_values[key] = (
            value if _matches_type(value, hints[key]) else convert_integral_floats(value)
        )
        if not _matches_type(validated_values[key], hints[key]):
            raise InputError(
                f"{owner} setting {key}={value!r} must be {_describe_type(hints[key])}."
            )
    return cls(**validated_values)


def convert_integral_floats(value: Any) -> Any:
    """Convert floats with integral values, such as 1e4, to `int`.

    Args:
        value: Any value. Lists are converted recursively, and other types are returned unchanged.
    """
    if isinstance(value, list):
        return list(map(convert_integral_floats, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def require_positive(settings: object, *names: str) -> None:
    """Raise `InputError` if an attribute is zero, negative or NaN.

    Args:
        settings: The object that has the attributes.
        *names: The attributes to check. A value of None selects a default and passes.
    """
    for name in names:
        value = getattr(settings, name)
        if value is not None and not value > 0:
            raise InputError(f"{name}={value} must be positive.")


def require_pattern(name: str, pattern: str | None) -> None:
    """Raise `InputError` if `pattern` is not a valid regular expression.

    Args:
        name: The name of the setting, for the error message.
        pattern: The expression. None passes.
    """
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise InputError(f"{name} is not a regular expression: {error}.") from None


def _matches_type(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin is Union:
        return any(_matches_type(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_matches_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            _matches_type(item, arguments[1]) for item in value.values()
        )
    if hint is Any:
        return True
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return isinstance(value, origin or hint)


def _describe_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is Union:
        return " or ".join(map(_describe_type, arguments))
    type_descriptions = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
    }
    return (type_descriptions | {list: "a list", dict: "a mapping of lists", type(None): "null"})[
        origin or hint
    ]
