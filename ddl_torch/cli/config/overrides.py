"""Prepare command-line overrides for Hydra's grammar."""

import os
import re
from collections.abc import Iterable
from types import NoneType
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from ddl_torch._utils.resources import list_config_names, list_shipped_checkpoints
from ddl_torch.errors import InputError

# Unquoted, Hydra fails on `(`, `=` or accents in these, and reads 2024_01 as a number.
_TEXT_KEYS = (
    *("out", "export", "baseline", "scoring.niqe"),
    *("data.subject_pattern", "data.cbct_pattern", "data.split_file"),
)
_LIST_KEYS = ("data.validation", "data.test", "methods", "plugins")
_TEXT_OR_LIST_KEYS = ("data.path", "data.test_path", *_LIST_KEYS)
_DIRECTORY_MAPPING_PREFIXES = ("reconstructions.", "sweep.test.anatomy.")
_NUMERIC_VALUE = re.compile(r"([-+\d.,e\[\] ]|true|false|null)*")
_CONFIG_GROUPS = ("experiment", "budget", "task", "data", "method")
# Mappings that start empty, where Hydra would demand a `+`.
_EMPTY_MAPPING_PREFIXES = ("settings.", "task.vary.", "sweep.")


def prepare_override(argument: str, *, is_multirun: bool) -> str:
    """Rewrite a command-line argument so that Hydra's grammar accepts it.

    Paths and patterns are quoted, and keys of initially empty mappings get the prefix `++`.

    Args:
        argument: An override such as `data.path=my scans`. Other arguments pass unchanged.
        is_multirun: Whether commas separate the values of a multirun.

    Returns:
        The rewritten argument.

    Raises:
        InputError: If the key is empty, or a config group's value is not a name.
    """
    key, equals, value = argument.partition("=")
    if key.lstrip("+").startswith(_DIRECTORY_MAPPING_PREFIXES) and equals:
        return f"++{key.lstrip('+')}={value if _is_quoted(value) else _quote_text(value)}"
    if key.startswith(_EMPTY_MAPPING_PREFIXES):
        return "++" + argument
    name = key.lstrip("+")
    if equals and not name:
        raise InputError(f"'{argument}' has no key; write key=value, without spaces around the =.")
    if name in (*_CONFIG_GROUPS, "trainer", "hydra") and equals:
        _require_group_choice(name, argument)
    if name in ("data.path", "data.test_path") and value and os.path.lexists(value):
        return format_literal_override(key, value)
    if (
        not equals
        or name not in _TEXT_KEYS + _TEXT_OR_LIST_KEYS
        or value == "null"
        or _is_quoted(value)
    ):
        return argument
    if name in _TEXT_OR_LIST_KEYS and re.fullmatch(r"\[.*\]", value):
        return f"{key}=" + re.sub(r"\[(.*?)\](?=,\[|$)", lambda match: _quote_list(match[1]), value)
    choices = value.split(",") if is_multirun and name != "out" else [value]
    return f"{key}=" + ",".join(map(_quote_list if name in _LIST_KEYS else _quote_text, choices))


def _require_group_choice(group: str, argument: str) -> None:
    """Refuse null, numbers and booleans for a config group, where Hydra raises a ValueError."""
    invalid_types = NoneType | int | float | (dict if group in ("experiment", "budget") else bool)
    if any(isinstance(value, invalid_types) for value in _parse_values(argument)):
        choices = ", ".join(list_config_names(group))
        advice = f"choose from {choices}" if choices else f"write {group}.KEY=VALUE"
        raise InputError(f"'{argument}' names no {group} config; {advice}.")


def list_overridden_keys(overrides: Iterable[str]) -> list[str]:
    """Return the dotted keys that overrides set, with those inside a mapping such as a={b:1}.

    Args:
        overrides: Overrides in Hydra's grammar.
    """
    keys = []
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        key, value = override.key_or_group, override.value()
        keys += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
    return keys


def format_literal_override(key: str, text: str) -> str:
    """Return an override that sets a key to a string, with no parsing or interpolation.

    Args:
        key: The dotted key, with any `+` prefix.
        text: The exact value.
    """
    return f"{key}=" + _quote_text(text.replace("${", r"\${"))


def find_plugin_paths(arguments: list[str]) -> list[str]:
    """Return the paths that the `plugins=` overrides name.

    Args:
        arguments: The command-line arguments, before `prepare_override`.
    """
    overrides = [argument for argument in arguments if argument.lstrip("+").startswith("plugins=")]
    return [
        path
        for override in overrides
        for path in _parse_values(prepare_override(override, is_multirun=False))
    ]


def redact_command(program: str, overrides: Iterable[str]) -> str:
    """Format a command line for a report, with `…` for every value that may be a name or a path.

    Args:
        program: The start of the command, such as `ddl compare`.
        overrides: Overrides in Hydra's grammar.

    Returns:
        The redacted command line.
    """
    shipped_names = {
        *list_shipped_checkpoints(),
        *(name for group in _CONFIG_GROUPS for name in list_config_names(group)),
    }
    arguments = [program]
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+~")
        if name in ("methods", "baseline", *_CONFIG_GROUPS):
            items = map(str, _parse_values(override) if equals else [])
            redacted = [item if item in shipped_names else "…" for item in items]
            value = f"[{','.join(redacted)}]" if name == "methods" else ",".join(redacted)
        elif name in _TEXT_KEYS + _TEXT_OR_LIST_KEYS or not (
            name.startswith("task.") or _NUMERIC_VALUE.fullmatch(value)
        ):
            value = "…"
        if name.startswith("settings.") and (method := name.split(".")[1]) not in shipped_names:
            name = name.replace(method, "…", 1)  # it may be a run's directory
        argument = (
            (
                name
                if name.startswith(_EMPTY_MAPPING_PREFIXES + _DIRECTORY_MAPPING_PREFIXES)
                else key
            )
            + equals
            + value
        )
        arguments.append(f"'{argument}'" if "[" in argument else argument)
    return " ".join(arguments)


def _parse_values(override: str) -> list[Any]:
    value = OverridesParser.create().parse_overrides([override])[0].value()
    return value if isinstance(value, list) else [value]


def _quote_list(items: str) -> str:
    parts = [part.strip() for part in re.findall(r"""\s*(?:'[^']*'|"[^"]*")|[^,]+""", items)]
    return "[" + ",".join(part if _is_quoted(part) else _quote_text(part) for part in parts) + "]"


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
