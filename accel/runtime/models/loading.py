"""Loading or copying a model, so that the worker may change its modules."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers

import accel
from accel.attn.spec import DTYPES
from accel.errors import one_line


def load_decoder(model: Any, *where: Any) -> Any:
    if isinstance(model, str | Path) and pretrained("AutoConfig", model).model_type == "whisper":
        return _load("WhisperForConditionalGeneration", model, *where)
    return _load("AutoModelForCausalLM", model, *where)


def load_encoder(model: Any, *where: Any) -> Any:
    return _load("AutoModel", model, *where).base_model


def load_tokenizer(name: str) -> Any:
    """If its files are missing, transformers gives a tokenizer with an empty vocabulary."""
    tokenizer = pretrained("AutoTokenizer", name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise accel.InvalidInputError(f"{name} has no tokenizer; save one beside the model")
    return tokenizer


def pretrained(kind: str, name: str | Path, **options: Any) -> Any:
    if str(name).startswith((".", "/", "~")) and not os.path.isdir(name):  # no hub id starts so
        raise accel.InvalidInputError(f"cannot load {name}: there is no such folder")
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # hubs and damaged files fail in many ways
        raise accel.InvalidInputError(f"cannot load {name}: {one_line(error)}") from error


def _load(
    kind: str, model: Any, dtype: Any, platform: accel.OmniPlatform, device: torch.device
) -> Any:
    if dtype is not None and dtype not in DTYPES.values():
        raise accel.InvalidInputError(f"dtype must be a torch float dtype, got {dtype!r}")
    if isinstance(model, str | Path):
        dtype = dtype or (torch.float32 if platform.is_cpu() else torch.bfloat16)
        own, report = pretrained(
            kind, model, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise accel.UnsupportedError(
                f"{model} has no weights for {missing[0]}, so it is not a model of this kind"
            )
    elif not isinstance(model, transformers.PreTrainedModel):
        raise accel.InvalidInputError(
            f"model must be an id, a folder or a transformers model, got {type(model).__name__}"
        )
    elif dtype not in (None, model.dtype):
        raise accel.InvalidInputError(f"the model is {model.dtype}; load it as {dtype} first")
    else:  # new modules and config over the same weights
        weights = {id(p): torch.nn.Parameter(p.detach(), False) for p in model.parameters()}
        own = copy.deepcopy(model, weights)
        if own.config._attn_implementation != "eager":
            own.set_attn_implementation("eager")
    return own.requires_grad_(False).eval().to(device)
