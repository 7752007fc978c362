"""What a grouped, gated or quantising product accepts. Each is checked as the batched plain product that it resembles.

These checks read only shapes and types and make only views, so they also serve `torch.compile`.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.gemm.fusion import GATES
from cutekit._kernels.gemm.groups import Ragged
from cutekit._kernels.gemm.operands import UP_TWINS, FusedOperands, Operands
from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit._kernels.gemm.windows import FAR
from cutekit._kernels.quantize.formats import ATOM_BYTES, ATOM_ROWS, blocked_size
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES, NARROW_TYPES, common_device
from cutekit.ops.gemm import _block_scaled
from cutekit.ops.gemm._checks import Result, check
from cutekit.ops.quantize._reblock import ATOM_SHAPE

# How `offsets` is read: as each group's end; as its rows in a buffer of its own; or as its length along K in one.
Form = Literal["offsets", "counts", "k_counts"] | None
_MAX_GROUPS = 2**16
_FORMS = (
    "Pass (rows, K) and (groups, K, N) with offsets; (M, rows) and (rows, N) with offsets; "
    "or (groups, capacity, K) and (groups, K, N) with counts."
)


class FusedOptions(NamedTuple):
    """The arguments that are not tensors. The first five are those of a plain product."""

    out_dtype: torch.dtype | None = None
    activation: Any = None
    fast_accum: bool = False
    config: Any = None
    alpha_power: int = 0
    form: Form = None
    quantize: str | None = None
    keeps_pre: bool = False
    expected_rows: int | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the activation is a gate."""
        return isinstance(self.activation, str) and self.activation in GATES

    @property
    def elementwise(self) -> Any:
        """The activation, or the gate's."""
        return GATES[self.activation] if self.is_gated else self.activation


class Checked(NamedTuple):
    """`views` has the inputs split into halves, and shaped to broadcast to `result.shape`, which has any groups."""

    views: FusedOperands
    result: Result
    ragged: Ragged | None
    shape: tuple[int, ...]  # of the output itself
    dtype: torch.dtype
    rows_layout: _block_scaled.ScaleLayout | None  # of `blocks_a`, if its rows end at offsets or are gathered


def check_fused(tensors: FusedOperands, options: FusedOptions) -> Checked:
    """Raises unless the arguments make a product."""
    common_device(tensors._asdict())
    ragged = _check_groups(tensors, options)
    rows_layout = _check_blocks(tensors, options, ragged)
    views = split_halves(_with_groups(tensors, options.form, ragged) if ragged else tensors, options)
    a, scale_a = _as_gathered(views)
    if ragged == "k":
        a = a.expand(len(tensors.offsets), *a.shape[-2:])
    wanted = None if options.quantize else options.out_dtype if tensors.out is None else tensors.out.dtype
    blocks_a = views.blocks_a
    if rows_layout:  # These are checked, so plain ones stand in for them.
        blocks_a = blocks_a.new_empty(1).expand(*a.shape[:-1], _block_scaled.count_blocks(a, blocks_a))
    halves = [(views.b, views.terms, views.blocks_b), (views.b_up, views.up_terms, views.blocks_b_up)]
    inputs = [
        Operands(a, b, **terms._replace(scale_a=scale_a)._asdict(), blocks_a=blocks_a, blocks_b=blocks_b)
        for b, terms, blocks_b in halves[: 1 + options.is_gated]
    ]
    result, *_ = [check(half, wanted, options.elementwise, ragged == "k") for half in inputs]
    if a.dtype not in (*HALF_TYPES, *NARROW_TYPES):
        raise TypeError(f"a and b are {a.dtype}. Grouped and quantising products take float16, bfloat16 or FP8.")
    shape = result.shape[1:] if ragged == "m" and options.form == "offsets" else result.shape
    dtype = _quantized_type(tensors, options, shape) if options.quantize else result.dtype
    _check_outputs(tensors, options, shape, dtype)
    views = views._replace(row_weights=_row_weights(tensors.row_weights, shape))
    return Checked(views, result, ragged, shape, dtype, rows_layout)


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of the scales of a quantised result."""
    return *shape[:-1], (shape[-1] + SCALE_BLOCK - 1) // SCALE_BLOCK


def _check_groups(tensors: FusedOperands, options: FusedOptions) -> Ragged | None:
    a, b, offsets, gather, form = tensors.a, tensors.b, tensors.offsets, tensors.gather, options.form
    if form is None:
        return None
    name, shapes = form.removeprefix("k_"), f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if offsets.dtype != torch.int32:
        raise TypeError(f"{name} is {offsets.dtype}. Pass torch.int32, as from cumsum(0, dtype=torch.int32).")
    if offsets.dim() != 1 or offsets.shape[0] > _MAX_GROUPS:
        raise ValueError(
            f"{name} has shape {tuple(offsets.shape)}. Pass one number for each of up to {_MAX_GROUPS} groups."
        )
    ragged: Ragged = "k" if form == "k_counts" or form == "offsets" and b.dim() == 2 else "m"
    row_rank = 1 + (form != "offsets")
    if a.dim() != (1 + row_rank if gather is None else 2) or b.dim() != (3 if ragged == "m" else a.dim()):
        raise ValueError(f"{shapes}, with {name}. {_FORMS}")
    if ragged == "k" and (
        options.is_gated or options.quantize or gather is not None or tensors.row_weights is not None
    ):
        raise ValueError(
            f"{shapes}, so the groups lie along K. Gates, quantize, gather and row_weights need rows in groups."
        )
    if gather is not None and gather.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"gather is {gather.dtype}. Pass torch.int32 or torch.int64.")
    if gather is not None and gather.dim() != row_rank:
        wanted = "(rows,)" if row_rank == 1 else "(groups, capacity)"
        raise ValueError(f"gather has shape {tuple(gather.shape)}. With {name}, pass a row of a for each of {wanted}.")
    rows = a.shape[:-1] if gather is None else gather.shape
    for owner, shape in (("b", b.shape[:-2]), ("a" if gather is None else "gather", rows[:-1])):
        if shape and shape[0] != offsets.shape[0]:
            raise ValueError(
                f"{owner} has {shape[0]} groups and {name} has {offsets.shape[0]}. Give each group one number."
            )
    if (length := a.shape[-1] if ragged == "k" else rows[-1]) > FAR:
        raise ValueError(f"The groups have {length} rows in all, and the limit is {FAR}. Split the product.")
    expected = options.expected_rows
    if not (expected is None or isinstance(expected, int) and expected >= 0):
        raise ValueError(f"expected_rows is {expected!r}. Pass the usual number of rows in a group, as an int.")
    return ragged


def _check_blocks(
    tensors: FusedOperands, options: FusedOptions, ragged: Ragged | None
) -> _block_scaled.ScaleLayout | None:
    """`Checked.rows_layout`."""
    a, scale, index = tensors.a, tensors.blocks_a, tensors.gather
    if not _block_scaled.check_types(a, tensors.b, scale, tensors.blocks_b):
        return None
    if ragged == "k":
        raise NotImplementedError(
            "MX and NVFP4 groups cannot lie along K. Use 16-bit operands, or FP8 with float32 block scales."
        )
    if options.form == "offsets":
        return _block_scaled.layout_of_rows(scale, a, a.shape[0] if index is None else index.shape[0])
    if index is None:
        return None
    blocks = _block_scaled.count_blocks(a, scale)
    if tuple(scale.shape) == (index.shape[0], blocked_size(index.shape[1], blocks) // ATOM_BYTES, *ATOM_SHAPE):
        return "grouped"
    _block_scaled.check_shape("scale_a", scale, (a.shape[0], blocks), ())
    return "plain" if scale.dim() == 2 else "blocked"


def _with_groups(tensors: FusedOperands, form: Form, ragged: Ragged) -> FusedOperands:
    """Gives a tensor that has a row or a number for each group the dimensions to broadcast over (groups, rows, N)."""
    changed, groups = {}, tensors.offsets.shape[0]
    for name, x in zip(tensors._fields, tensors, strict=True):
        if x is None:
            continue
        kind = name.removesuffix("_up")
        if kind == "bias" and x.dim() == 2 or kind == "scale_b" and ragged == "m" and x.dim() in (1, 2):
            if x.shape[0] not in (1, groups):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}. Give it a first dimension of the {groups} groups."
                )
            changed[name] = x[:, None] if x.dim() == 2 else x[:, None, None]
        elif kind == "scale_a" and ragged == "m" and x.shape == tensors.a.shape[:-1]:
            changed[name] = x[..., None]
        elif kind == "c" and ragged == "m" and form == "offsets" and x.dim() > 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}. Pass one that broadcasts to (rows, N).")
    return tensors._replace(**changed)


def split_halves(tensors: FusedOperands, options: FusedOptions) -> FusedOperands:
    """Gives every operand that runs along N its twin, as a view if the caller has passed [gate | up]."""
    paired = [name for name, twin in UP_TWINS.items() if getattr(tensors, twin) is not None]
    if not options.is_gated:
        if paired:
            raise ValueError(
                f"{paired[0].replace('blocks', 'scale')} is a pair, which only a gate takes. "
                f"Pass one tensor, or an activation in {list(GATES)}."
            )
        return tensors
    for name in paired:
        gate, up = getattr(tensors, name), getattr(tensors, UP_TWINS[name])
        if gate.shape != up.shape or gate.dtype != up.dtype:
            raise ValueError(
                f"The halves of {name} are {tuple(gate.shape)} of {gate.dtype} and {tuple(up.shape)} of {up.dtype}. "
                "Make them alike."
            )
    if tensors.b.dim() < 2 or "b" not in paired and tensors.b.shape[-1] % 2:
        raise ValueError(f"b has shape {tuple(tensors.b.shape)}. A gate needs (..., K, 2N), with columns [gate | up].")
    n, changed = tensors.b.shape[-1] // (1 if "b" in paired else 2), {}
    for name, twin in UP_TWINS.items():
        if name not in paired and (whole := getattr(tensors, name)) is not None:
            is_blocks = name == "blocks_b"
            changed[name], changed[twin] = _block_halves(whole, tensors.a, n) if is_blocks else _halves(name, whole, n)
    return tensors._replace(**changed)


def straddles(scale: Tensor, n: int) -> bool:
    """Whether these are the block scales of [gate | up], in which up does not begin a block."""
    has_blocks = scale.dim() > 1 and scale.shape[-1] == (2 * n + SCALE_BLOCK - 1) // SCALE_BLOCK
    return has_blocks and n % SCALE_BLOCK != 0 and scale.shape[-1] > 1


def _halves(name: str, whole: Tensor, n: int) -> tuple[Tensor, Tensor]:
    width, is_scale = whole.shape[-1] if whole.dim() else 1, name == "scale_b"
    if is_scale and straddles(whole, n):  # These stand in for the scales of each column, which are made later.
        return (whole[..., :1].expand(*whole.shape[:-1], n),) * 2
    if width == 2 * n or is_scale and n % SCALE_BLOCK == 0 and width == 2 * n // SCALE_BLOCK:
        return whole[..., : width // 2], whole[..., width // 2 :]
    if width == 1 and not (is_scale and whole.dim() > 1 and whole.shape[-2] > 1 and 2 * n > SCALE_BLOCK):
        return whole, whole
    raise ValueError(
        f"{name} has shape {tuple(whole.shape)}, which does not cover the {2 * n} columns of [gate | up]. "
        "Pass one that does, or a pair (gate, up)."
    )


def _block_halves(whole: Tensor, a: Tensor, n: int) -> tuple[Tensor, Tensor]:
    blocks, width = _block_scaled.count_blocks(a, whole), whole.shape[-1]
    _block_scaled.check_shape("scale_b", whole, (blocks, 2 * n), whole.shape[: -1 - (width == 2 * n)])
    if width != 2 * n and n % ATOM_ROWS:
        raise ValueError(
            f"The up half of b begins at column {n}, inside a tile of {ATOM_ROWS} blocked scales. "
            "Pass plain scales, or a pair (gate, up) that were blocked apart."
        )
    return whole[..., : width // 2], whole[..., width // 2 :]


def _as_gathered(views: FusedOperands) -> tuple[Tensor, Tensor | None]:
    """Views with the shapes that `a` and its scales would have once gathered."""
    a, scale, index = views.a, views.scale_a, views.gather
    if index is None:
        return a, scale
    if a.shape[0] == 0 and index.numel():
        raise ValueError("a has no rows to gather. Pass at least one.")
    if scale is not None and scale.dim() > 1:
        if (
            scale.dim() > 2
            or scale.shape[0] not in (1, a.shape[0])
            or scale.shape[0] != a.shape[0]
            and scale.shape[1] > 1
        ):
            raise ValueError(
                f"scale_a has shape {tuple(scale.shape)}. It is gathered with a, so give it a's {a.shape[0]} rows."
            )
        scale = _repeated(scale, index.shape)
    return _repeated(a, index.shape), scale


def _repeated(matrix: Tensor, rows: tuple[int, ...]) -> Tensor:
    return matrix[:1].expand(*rows, -1) if matrix.shape[0] else matrix.new_empty(*rows, matrix.shape[1])


def _row_weights(weights: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    if weights is None:
        return None
    if weights.dtype not in (*HALF_TYPES, torch.float32):
        raise TypeError(f"row_weights is {weights.dtype}. Convert it to float16, bfloat16 or float32.")
    if tuple(weights.shape) not in (shape[:-1], (*shape[:-1], 1)):
        raise ValueError(f"row_weights has shape {tuple(weights.shape)}. Pass one for each row: {shape[:-1]}.")
    return weights[..., None] if weights.dim() < len(shape) else weights


def _quantized_type(tensors: FusedOperands, options: FusedOptions, shape: tuple[int, ...]) -> torch.dtype:
    if options.quantize != "1x128":
        raise ValueError(f'quantize is {options.quantize!r}. Pass "1x128", or call cutekit.quantize on the result.')
    dtype = options.out_dtype or (torch.float8_e4m3fn if tensors.out is None else tensors.out.dtype)
    if dtype not in FP8_TYPES:
        raise TypeError(f"A quantised result cannot be {dtype}. Use one of {', '.join(map(str, FP8_TYPES))}.")
    if shape[-1] % 16:
        raise ValueError(f"A quantised result cannot be {shape[-1]} wide. Use a multiple of 16, or cutekit.quantize.")
    return dtype


def _check_outputs(tensors: FusedOperands, options: FusedOptions, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensors.out is not None and options.out_dtype not in (None, tensors.out.dtype):
        raise TypeError(f"out is {tensors.out.dtype} but out_dtype is {options.out_dtype}. Leave out_dtype unset.")
    for name, x, wanted in (
        ("out", tensors.out, (shape, dtype)),
        ("out[1]", tensors.out_scale, (scale_shape(shape), torch.float32)),
    ):
        if x is not None and (tuple(x.shape), x.dtype) != wanted:
            raise ValueError(
                f"{name} is {tuple(x.shape)} of {x.dtype}. For this product pass {wanted[0]} of {wanted[1]}."
            )
