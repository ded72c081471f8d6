"""Builds the language model of a config on the meta device, and imports its loss."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.inputs import VOCABULARY
from parcomp.errors import ParcompError, ParcompWarning, suggest
from parcomp.importers.experts import has_experts
from parcomp.importers.torch.experts import routing_experts
from parcomp.importers.torch.exporting import exported, quiet
from parcomp.importers.torch.program import convert
from parcomp.importers.transformers.finishing import finish
from parcomp.importers.transformers.in_place import without_private_writes
from parcomp.importers.transformers.layers import (
    EntangledLayers,
    copy_layers,
    skipping_equal_layers,
)
from parcomp.importers.transformers.masks import without_plain_masks
from parcomp.importers.transformers.starting_values import starting_values
from parcomp.ir.function import Function

DEFAULT_OPTIONS = {"optimizer": "adamw", "precision": "bf16-mixed", "stages": "auto"}

_MISSPELT = 0.88
"""Keys that are less alike than this, such as `sep_token_id` and `pad_token_id`, are two keys."""

_HEADS = (
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "AutoModelForSeq2SeqLM"),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "AutoModelForMaskedLM"),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
)
"""A config that names no architecture gets the first of these that its type has."""


def import_model(fields: dict[str, Any], batch: int, seq: int) -> ModuleOp:
    factory = _factory(fields)
    try:
        with quiet():
            model = _build(factory, fields)
            starts = starting_values(model)
    except Exception as error:  # A model's code refuses a bad config in any way it likes.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise ParcompError(f"transformers cannot build it ({cause}); fix the config") from None
    _check_sizes(model, seq)
    with routing_experts():
        module = _export(model, batch, seq)
    finish(module, starts)
    function = Function(module)
    function.set("parcomp.source", "transformers")
    function.set("parcomp.batch", batch)
    function.set("parcomp.seq", seq)
    function.set("parcomp.tokens", batch * seq)
    function.set(VOCABULARY, _vocabulary(model))
    function.set("parcomp.options", DEFAULT_OPTIONS)
    _warn_of_dense_experts(function, model)
    return module


def warn_of_ignored_keys(fields: dict[str, Any], name: str) -> None:
    if fields.get("quantization_config"):
        _warn(
            f'{name}: "quantization_config" is ignored, so this plans the model with unquantized '
            "weights in the dtypes of --precision; remove the key to silence this"
        )
    if fields["model_type"] in configuration_auto.CONFIG_MAPPING_NAMES:
        kind = configuration_auto.CONFIG_MAPPING[fields["model_type"]]
        for key, meant in _misspelt_keys(fields, kind):
            _warn(
                f'{name}: "{key}" is no key of this model, and "{meant}" takes its default; '
                "rename it if you meant that"
            )


def _misspelt_keys(fields: dict[str, Any], kind: Any) -> Iterator[tuple[str, str]]:
    """Real configs carry many keys that nothing reads, so only a near miss is worth a word."""
    aliases = getattr(kind, "attribute_map", {})
    known = {*inspect.signature(kind.__init__).parameters, *aliases} - {"self", "kwargs"}
    present = {aliases.get(key, key) for key in fields}
    absent = [key for key in known if aliases.get(key, key) not in present]
    for key, value in fields.items():
        if isinstance(value, dict) and (part := getattr(kind, "sub_configs", {}).get(key)):
            yield from _misspelt_keys(value, part)
        elif key not in known:
            for meant in difflib.get_close_matches(key, absent, n=1, cutoff=_MISSPELT):
                yield key, meant


def _vocabulary(model: Any) -> int:
    """The encoder's and the decoder's may differ, and then this is the larger."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return max((table.weight.shape[0] for table in tables if hasattr(table, "weight")), default=0)


def _factory(fields: dict[str, Any]) -> Any:
    """The `Auto` class that builds the config's architecture."""
    kind, known = fields["model_type"], configuration_auto.CONFIG_MAPPING_NAMES
    if kind not in known:
        fix = suggest(kind, known)
        if "auto_map" in fields:
            fix = "parcomp runs no code from a model's repository, so build it and use from_torch"
        raise ParcompError(f"transformers {transformers.__version__} has no {kind!r} model; {fix}")
    heads = {names[kind]: factory for names, factory in _HEADS if kind in names}
    if not heads:
        raise ParcompError(
            f"a {kind!r} model is no causal, masked or sequence-to-sequence language model; "
            "build it in Python and use from_torch"
        )
    wanted = fields.get("architectures") or list(heads)
    wanted = str(wanted[0] if isinstance(wanted, list) else wanted)
    for architecture, factory in heads.items():
        if architecture.lower() == wanted.lower():
            return getattr(transformers, factory)
    raise ParcompError(
        f'{wanted} is no language model with a loss over tokens; set "architectures" to '
        f'["{next(iter(heads))}"], or build it in Python and use from_torch'
    )


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """A config may name kernels on the hub, which transformers would fetch and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if "attn_implementation" not in key and "experts_implementation" not in key
    }


def _build(factory: Any, fields: dict[str, Any]) -> Any:
    kind = configuration_auto.CONFIG_MAPPING[fields["model_type"]]
    config = kind.from_dict(_without_kernels(fields))
    for part in (config, config.get_text_config()):
        part.use_cache = part.output_attentions = part.output_hidden_states = False
        part.return_dict = True
    with torch.device("meta"):
        # The dtype in a config is that of its checkpoint. The precision option sets ours.
        model = factory.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.register_forward_hook(lambda module, inputs, output: output.loss)
    return model.train()


def _check_sizes(model: Any, seq: int) -> None:
    config = model.config.get_text_config()
    layers = getattr(config, "num_hidden_layers", None)
    if isinstance(layers, int) and layers < 1:
        raise ParcompError(f"the model has {layers} layers; give it at least one")
    heads, shared = (
        getattr(config, f"num_{key}_heads", None) for key in ("attention", "key_value")
    )
    if isinstance(heads, int) and isinstance(shared, int) and shared > 0 and heads % shared:
        raise ParcompError(
            f'"num_key_value_heads" is {shared}, which does not divide the {heads} attention '
            "heads; make it a divisor"
        )
    rows = getattr(config, "max_position_embeddings", None)
    if not isinstance(rows, int) or rows < 1 or getattr(config, "rope_parameters", None):
        return
    # A lookup past the end of a table of positions would read zeros. If the table has a row for
    # padding, its positions start after that.
    longest, words = rows, model.get_input_embeddings()
    for table in model.modules():
        is_positions = isinstance(table, torch.nn.Embedding) and table.num_embeddings == rows
        if is_positions and table.weight is not words.weight and table.padding_idx is not None:
            longest = rows - table.padding_idx - 1
    if seq > longest:
        key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        raise ParcompError(
            f"the model has {longest} positions, not {seq}; lower --seq, or raise {key!r}"
        )


class _KeepConstants(torch.overrides.TorchFunctionMode):
    """A constant that the model's code makes on the meta device would lose its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)


def _export(model: Any, batch: int, seq: int) -> ModuleOp:
    tokens = torch.empty(batch, seq, dtype=torch.int64, device="meta")
    inputs = {"input_ids": tokens, "labels": tokens}
    try:
        with without_plain_masks(), _KeepConstants(), skipping_equal_layers(model):
            program = exported(model, (), inputs)
        without_private_writes(program.graph)
        module = convert(program, complete=copy_layers).module
    except (EntangledLayers, ParcompError):
        # If the model itself is at fault, this fails as well, and says so.
        with without_plain_masks(), _KeepConstants():
            program = exported(model, (), inputs)
        without_private_writes(program.graph)
        module = convert(program).module
    return module


def _warn_of_dense_experts(function: Function, model: Any) -> None:
    """A few models write out their experts, and so run all of them on every token."""
    layers = (layer for name, layer in model.named_modules() if name.endswith(".experts"))
    layer = next(layers, None)
    if layer is not None and not has_experts(function):
        _warn(
            f"{type(layer).__name__} does not use transformers' experts interface, so it is "
            "planned as it is written, with none of the savings of sparse experts"
        )


def _warn(message: str) -> None:
    warnings.warn(message, ParcompWarning, stacklevel=2)
