"""Checking a parsed file against msgspec records, with errors that say how to fix it.

A type that carries `msgspec.Meta(description=...)` completes the sentence "it must be ...".
"""

from __future__ import annotations

import re
import reprlib
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from parcomp.errors import ParcompError, suggest

_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_FIELD_ERROR = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)
_TABLE = "a table of keys and values"


def checked(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`. Errors call it `name`, and its parts by their path in it."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ParcompError(_explained(str(error), value, kind, name)) from None
    except UnicodeError:
        raise ParcompError(f"{name} has a text that is not valid Unicode; retype it") from None


def checked_entries(table: dict[str, Any], kind: Any, name: str) -> dict[str, Any]:
    """Each value as the type `kind`. An error starts with the key, which msgspec leaves out."""
    with suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(table, dict[str, kind])
    entries = {}
    for key, value in table.items():
        try:
            entries[key] = checked(value, kind, name)
        except ParcompError as error:
            raise ParcompError(f"{key!r}: {error.message}") from None
    return entries


def _explained(error: str, value: Any, kind: Any, name: str) -> str:
    cause, _, path = error.partition(" - at `$")
    info, where = inspect.type_info(kind), ""
    # Follow the path down to the first type that describes itself, or else to the fault.
    for key, index in _PATH_STEP.findall(path):
        if isinstance(info, inspect.StructType):
            info = next(field.type for field in info.fields if field.encode_name == key)
            value, where = value[key], f"{where}.{key}"
        elif isinstance(info, inspect.CollectionType):
            info, value, where = info.item_type, value[int(index)], f"{where}[{index}]"
        else:
            break
    where = where.removeprefix(".") or name
    if isinstance(info, inspect.Metadata):
        wanted = (info.extra_json_schema or {})["description"]
        return f"{where} must be {wanted}, not {reprlib.repr(value)}"
    if isinstance(info, inspect.StructType) and (match := _FIELD_ERROR.fullmatch(cause)):
        if match[1] == "missing required":
            return f"{where} lacks {match[2]!r}; add it"
        keys = [field.encode_name for field in info.fields]
        return f"{where} has no key {match[2]!r}; {suggest(match[2], keys)}"
    if isinstance(info, inspect.StructType | inspect.DictType):
        return f"{where} must be {_TABLE}, not {reprlib.repr(value)}"
    return f"{where} cannot be {reprlib.repr(value)} ({cause}); fix it"
