"""Finding and reading a Hugging Face config. Nothing here loads a framework."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from parcomp.errors import ParcompError
from parcomp.support.extras import require

CONFIG_FILE = "config.json"
MAX_LAYERS = 10_000

_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
# A name without an owner has no dot, so that a file with a mistyped suffix is not taken for one.
_HUB_NAME = re.compile(r"\w[\w-]*|\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".json", ".mlir", ".pt2", ".txt")


def is_json(text: str) -> bool:
    return _JSON_OBJECT.match(text) is not None


def parse_config(text: str, name: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{name}:{error.lineno}:{error.colno}"
        raise ParcompError(f"this is not JSON ({error.msg}); fix the config", place) from None
    except (ValueError, RecursionError) as error:
        raise ParcompError(f"cannot read the JSON ({error}); fix the config", name) from None
    if not isinstance(fields.get("model_type"), str):
        raise ParcompError(
            'this JSON has no "model_type", so it is no Hugging Face config; '
            f"give a model's {CONFIG_FILE}, parcomp IR, StableHLO text or a torch.export archive",
            name,
        )
    _check_layers(fields, name)
    return fields


def _check_layers(fields: dict[str, Any], name: str) -> None:
    """transformers builds every layer before anything else could refuse so many."""
    parts = [fields]
    while parts:
        for key, value in parts.pop().items():
            if isinstance(value, dict):
                parts.append(value)
            elif key.endswith(("layer", "layers")) and type(value) is int and value > MAX_LAYERS:
                message = f'"{key}" is over the limit of {MAX_LAYERS:,} layers; lower it'
                raise ParcompError(message, name)


def is_hub_name(path: str) -> bool:
    """Whether `path` reads as `owner/model` rather than as a local path, mistyped or not."""
    local = os.path.lexists(path.partition("/")[0]) or path.lower().endswith(_FILE_SUFFIXES)
    return not local and _HUB_NAME.fullmatch(path) is not None


def download_config(name: str) -> str:
    """The path of the model's config in the hub's cache. No other file is fetched."""
    hub = require("huggingface_hub", "transformers")
    try:
        return hub.hf_hub_download(name, CONFIG_FILE)
    except Exception as error:  # The hub and its HTTP client each refuse in several ways.
        cause = str(error).strip().partition("\n")[0][:160]
        raise ParcompError(
            f"there is no such file, and the hub gives no {CONFIG_FILE} under this name "
            f"({type(error).__name__}: {cause}); check the name, run `hf auth login` for a gated "
            "model, or give the path of a config",
            name,
        ) from None
