"""Safetensors to GGUF, for dense Granite and Llama models, one tensor at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from haltwise.budgets.errors import UsageError
from haltwise.providers.local.spec import Report

VERSION = "1"
"""Raise it when the output changes, so that cached conversions are made again."""

SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
USE_GGUF = "Use a GGUF build of the model, from a file or a hub repository."

_ARCHITECTURES = {"granite": "granite", "granitemoehybrid": "granite", "llama": "llama"}
_DTYPES = {"F32": Quant.F32, "F16": Quant.F16, "BF16": Quant.BF16}
_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text by the name of a model that uses it.
_PRE_TOKENIZERS = {(_CL100K, "ByteLevel"): "dbrx", ("Digits", "ByteLevel"): "smollm"}
# The tensors that gguf's own table has no name for. One with two names holds both, stacked.
_SHARED_MLP = {"input_linear": ["ffn_gate", "ffn_up"], "output_linear": ["ffn_down"]}


@dataclass(frozen=True, slots=True)
class _Tensor:
    """One tensor of a model's weights."""

    name: str
    raw: NDArray[np.uint8]
    """Mapped from the file, and not read until `encode`."""
    stored: Quant

    @property
    def shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_from_byte_shape(self.raw.shape, self.stored)

    @property
    def target(self) -> Quant:
        block = gguf.GGML_QUANT_SIZES[Quant.Q8_0][0]
        return Quant.Q8_0 if self.raw.ndim == 2 and self.shape[1] % block == 0 else Quant.F32

    def encode(self, head_size: int) -> NDArray[Any]:
        raw = self.raw
        if self.name.endswith(("attn_q.weight", "attn_k.weight")):
            # Transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            raw = raw.reshape(-1, 2, head_size // 2, raw.shape[1]).swapaxes(1, 2).reshape(raw.shape)
        return gguf.quantize(gguf.dequantize(raw, self.stored), self.target)


def is_weights(name: str) -> bool:
    return "/" not in name and fnmatchcase(name, "model*.safetensors")


def read_settings(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config and tokenizer, or a `UsageError` if it cannot be converted."""
    with _converting(name):
        config = json.loads((folder / "config.json").read_bytes())
        kind = config.get("model_type")
        if kind not in _ARCHITECTURES:
            raise ValueError(f"its architecture is {kind!r}, not {' or '.join(_ARCHITECTURES)}")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        layers = set(config.get("layer_types") or ()) - {"attention", "full_attention"}
        unsupported = {
            "experts": config.get("num_local_experts"),
            f"layers of type {sorted(layers)}": layers,
            "scaled positions": rope.get("rope_type", rope.get("type", "default")) != "default",
            "no rotary positions": config.get("position_embedding_type", "rope") != "rope",
            "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
            "biases": config.get("attention_bias") or config.get("mlp_bias"),
            "quantized weights": config.get("quantization_config"),
        }
        if found := [feature for feature, present in unsupported.items() if present]:
            raise ValueError(f"it has {' and '.join(found)}")
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        _pre_tokenizer(tokenizer)
    return {**config, **rope}, tokenizer


def convert(folder: Path, target: Path, name: str, report: Report) -> None:
    """Write the model in `folder` to `target`, with its matrices as Q8_0."""
    config, tokenizer = read_settings(folder, name)
    writer = gguf.GGUFWriter(target, _ARCHITECTURES[config["model_type"]])
    with _converting(name), closing(writer):
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        _add_shape(writer, config, head_size)
        _add_vocabulary(writer, folder, tokenizer, config["vocab_size"])
        tensors = list(_tensors(folder, config["num_hidden_layers"]))
        if not tensors:
            raise ValueError("it has no model.safetensors")
        for tensor in tensors:
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.target)
            writer.add_tensor_info(
                tensor.name, shape, np.dtype(np.uint8), math.prod(shape), tensor.target
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(tensor.raw.size for tensor in tensors)
        for tensor in tensors:
            report(f"Converting {name}", done, total)
            writer.write_tensor_data(tensor.encode(head_size))
            done += tensor.raw.size
        report(f"Converting {name}", total, total)


@contextmanager
def _converting(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        missing = Path(error.filename).name
        raise UsageError(f"Cannot convert {name}: it has no {missing}. {USE_GGUF}") from error
    except KeyError as error:
        raise UsageError(f"Cannot convert {name}: its files lack {error}. {USE_GGUF}") from error
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise UsageError(f"Cannot convert {name}: {error}. {USE_GGUF}") from error


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any], head_size: int) -> None:
    heads = config["num_attention_heads"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(
        config.get("shared_intermediate_size") or config["intermediate_size"]
    )
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if writer.arch == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())
    known = _PRE_TOKENIZERS.get(
        tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    )
    if known is None or tokenizer["model"]["type"] != "BPE" or tokenizer.get("normalizer"):
        raise ValueError("its tokenizer is of an unknown kind")
    return "llama-bpe" if known == "dbrx" and tokenizer["model"].get("ignore_merges") else known


def _add_vocabulary(
    writer: gguf.GGUFWriter, folder: Path, tokenizer: dict[str, Any], size: int
) -> None:
    texts = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, index in tokenizer["model"]["vocab"].items():
        texts[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        # Control tokens are left out of replies, which must not happen to <tool_call>.
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        texts[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _tensors(folder: Path, layers: int) -> Iterator[_Tensor]:
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(path for path in folder.iterdir() if is_weights(path.name)):
        for name, tensor in SafetensorsLocal(file).tensors.items():
            if name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these.
                continue
            if tensor.dtype not in _DTYPES:
                raise ValueError(f"{name!r} is stored as {tensor.dtype!r}")
            names = _gguf_names(name, known)
            raw = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
            for new, part in zip(names, np.split(raw, len(names)), strict=True):
                yield _Tensor(f"{new}.weight", part, _DTYPES[tensor.dtype])


def _gguf_names(name: str, known: gguf.TensorNameMap) -> list[str]:
    stem = name.removesuffix(".weight")
    layer, _, part = stem.removeprefix("model.layers.").partition(".shared_mlp.")
    if part in _SHARED_MLP:
        return [f"blk.{layer}.{new}" for new in _SHARED_MLP[part]]
    if stem not in known:
        raise ValueError(f"it has an unknown tensor, {name!r}")
    return [known[stem]]
