"""Atomic updates of elements in memory."""

from collections.abc import Sequence

from cutlass import Boolean, Int32, Int64

from cutekit.device.ptx._memory import PTX_TYPES, TYPE_BYTES
from cutekit.device.ptx._trace import Value, operands, ptx

_TYPES = {
    "add": ("float16", "bfloat16", "float32", "float64", "int32", "int64"),
    **dict.fromkeys(("max", "min"), ("float32", "float64", "int32", "int64")),
}


def check_reduction(operation: str, dtype: str) -> None:
    """Refuses an atomic update that the hardware does not have."""
    if operation not in _TYPES:
        raise ValueError(f'reduce is {operation!r}. Pass "add", "max" or "min".')
    if dtype not in _TYPES[operation]:
        raise TypeError(f"There is no atomic {operation} of {dtype}. Use a tensor of {', '.join(_TYPES[operation])}.")


def atomic_type(operation: str, dtype: str) -> str:
    """The type suffix of `red` and `atom`."""
    return PTX_TYPES.get(dtype) or ("u64" if (operation, dtype) == ("add", "int64") else f"s{8 * TYPE_BYTES[dtype]}")


def reduce_words(
    space: str,
    address: Value,
    words: Sequence[Value],
    operation: str,
    dtype: str,
    only_if: Value = True,
    count: int = 1,
) -> None:
    """Combines `count` elements with those in memory. That is 1, or to add, 2 of 16 bits or up to 4 global float32."""
    name, guard = atomic_type(operation, dtype), Boolean(only_if)
    if TYPE_BYTES[dtype] == 2:
        text = f"red.{space}.add.noftz.{name}x2 [$0], $2;"
        if count == 1:
            text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; @$1 red.{space}.add.noftz.{name} [$0], low; }}"
        ptx("@$1 " * (count == 2) + text, address, guard, *words)
    elif dtype in PTX_TYPES and operation != "add":
        # Floats order as signed integers do, except that negative ones order as unsigned integers do in reverse.
        width, opposite = 8 * TYPE_BYTES[dtype], "min" if operation == "max" else "max"
        (bits,) = ptx(f"mov.b{width} $0, $1;", *words, returns=[Int32 if width == 32 else Int64])
        nan = (1 << width - 1) - 1 if operation == "max" else -1  # It wins, as in torch.
        (bits,) = ptx(f"selp.b{width} $0, $1, {nan}, $2;", bits, words[0] == words[0], returns=[type(bits)])
        ptx(f"@$1 red.{space}.{operation}.s{width} [$0], $2;", address, guard & (bits >= 0), bits)
        ptx(f"@$1 red.{space}.{opposite}.u{width} [$0], $2;", address, guard & (bits < 0), bits)
    else:
        vector, sources = ("", "$2") if count == 1 else (f".v{count}", operands(2, count))
        ptx(f"@$1 red.{space}.{operation}{vector}.{name} [$0], {sources};", address, guard, *words)
