"""Float32 arithmetic that is one instruction each, and its reduction across lanes."""

from collections.abc import Callable

from cutlass import Float32

from cutekit.device.ptx._trace import Value, ptx


def _instruction(name: str) -> Callable[..., Value]:
    def apply(*values: Value) -> Value:
        sources = ", ".join(f"${i + 1}" for i in range(len(values)))
        return ptx(f"{name}.f32 $0, {sources};", *map(Float32, values), returns=[Float32])[0]

    return apply


fmax, fabs, fma = map(_instruction, ("max", "abs", "fma.rn"))
exp2, log2, reciprocal = (_instruction(f"{name}.approx.ftz") for name in ("ex2", "lg2", "rcp"))


def warp_reduce(combine: Callable[[Value, Value], Value], value: Value, lanes: int, step: int = 1) -> Value:
    """Combines the values of `lanes` lanes that are `step` apart, and gives all of them the result."""
    for bit in range(lanes.bit_length() - 1):
        (other,) = ptx(f"shfl.sync.bfly.b32 $0, $1, {step << bit}, 31, 0xffffffff;", value, returns=[Float32])
        value = combine(value, other)
    return value
