"""`cutekit warmup` and `cutekit cache`."""

import re
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from cutekit._architectures import NAMES

cache = typer.Typer(no_args_is_help=True, help="List or clear the cache of compiled kernels.")
_TYPES = ("bfloat16", "float16", "float32")


def warmup(
    what: Annotated[list[str], typer.Argument(help="Layers as NxK, or one transformers model by name or folder.")],
    arch: Annotated[str, typer.Option(help=f"One of {NAMES}. No GPU is needed.")] = "sm_90a",
    sm_count: Annotated[int | None, typer.Option(min=1, help="The GPU's SMs, if not 132, or 148 on Blackwell.")] = None,
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(_TYPES)}.")] = "bfloat16",
    fp8: Annotated[str | None, typer.Option(help="tensor, row or block.")] = None,
    bias: Annotated[bool, typer.Option(help="Layers given as NxK have a bias.")] = False,
    backward: Annotated[bool, typer.Option(help="Also compile what training needs.")] = False,
) -> None:
    """Compile all that a model or some layers can need, for any batch and length, into the cache."""
    if dtype not in _TYPES:
        raise typer.BadParameter(f"--dtype is {dtype!r}. Use one of {', '.join(_TYPES)}.")
    shapes = [re.fullmatch(r"(\d{1,9})[x×,](\d{1,9})", text) for text in what]
    if not all(shapes) and (len(what) > 1 or re.fullmatch(r"[\dx×,]+", what[0])):
        raise typer.BadParameter("Give every layer as NxK, such as 14336x4096, or give one model. M can be anything.")
    import torch

    from cutekit import nn, runtime

    try:
        layers = [nn.Product(int(x[1]), int(x[2]), getattr(torch, dtype), bias, fp8) for x in shapes if x]
        model = layers or nn.convert(_model_without_weights(what[0], getattr(torch, dtype)), fp8)
        kernels = nn.warmup(model, backward=backward, arch=arch, sm_count=sm_count)
    except (ValueError, TypeError, OSError) as error:
        raise typer.BadParameter(str(error)) from None
    print(f"{len(kernels)} kernels for {arch} are in {runtime.cache_dir()}.")


def _model_without_weights(name: str, dtype: Any) -> Any:
    import torch

    from cutekit.nn._bridge import bridge

    if bridge is None:
        raise ValueError("Reading a model needs transformers 5. Install it, or give the layers as NxK.")
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        model = (kind._from_config if kind else transformers.AutoModel.from_config)(config, dtype=dtype)
        if stored := getattr(config, "quantization_config", None):
            _quantize_layers(model, stored)
    return model


def _quantize_layers(model: Any, stored: dict[str, Any]) -> None:
    """Gives the model the layers that loading its checkpoint would."""
    from transformers.quantizers import AutoHfQuantizer

    if (method := stored.get("quant_method")) != "fp8":
        raise ValueError(
            f"This model is quantised with {method!r}, and the command knows only 'fp8'. "
            "Load it, and call cutekit.warmup(model, arch=...)."
        )
    AutoHfQuantizer.from_config(stored, pre_quantized=True).preprocess_model(model)


@cache.command("list")
def list_entries() -> None:
    """Show each entry, and whether this version of cutekit can use it."""
    from cutekit.runtime import _cache, cache_dir
    from cutekit.runtime._compile import toolchain

    entries, table = _cache.entries(), Table("state", "size", "entry", box=None)
    for entry in entries:
        state = "damaged" if entry.key is None else "current" if toolchain() in entry.key else "stale"
        table.add_row(state, decimal(entry.bytes), re.sub(r"\b[0-9a-f]{32} ", "", entry.key or entry.path.name))
    Console(markup=False).print(table) if entries else None
    print(f"{len(entries)} entries, {decimal(sum(entry.bytes for entry in entries))}, in {cache_dir()}")


@cache.command()
def clear() -> None:
    """Delete every entry. Other files in the folder stay."""
    from cutekit.runtime import _cache, cache_dir

    print(f"Deleted {_cache.clear()} entries from {cache_dir()}")
