"""Element types, a CTA's shared memory, and a thread's own loads and stores."""

from collections.abc import Sequence

from cutlass import Float32, Int16, Int32, Int64, Uint8, cute

from cutekit.device.ptx._trace import Value, operands, ptx

SHARED_BYTES = 227 * 1024  # the most that one CTA can have, on sm90 and on sm100

ELEMENT_BYTES = {"float8_e4m3fn": 1, "float8_e5m2": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
INTEGER_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
TYPE_BYTES = ELEMENT_BYTES | INTEGER_BYTES  # `ELEMENT_BYTES` has the floating types, which tensor cores take.
PTX_TYPES = {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}


class SharedMemory:
    """Hands out a CTA's shared memory before any tracing, so that `bytes` is known at launch."""

    def __init__(self) -> None:
        self.bytes = 0

    def allocate(self, size: int, alignment: int = 16, name: str = "") -> int:
        """Reserves `size` bytes and returns their offset, which `shared_address` turns into an address.

        The simulator's findings call them `name`, after the variable that the kernel's line assigns.
        """
        offset = -(-self.bytes // alignment) * alignment
        if offset + size > SHARED_BYTES:
            raise ValueError(
                f"This kernel needs at least {offset + size} bytes of shared memory, and a CTA has {SHARED_BYTES}. "
                "Use fewer stages or smaller tiles."
            )
        self.bytes = offset + size
        return offset


def shared_address(offset: Value = 0) -> Value:
    """The 32-bit address of a byte of the shared memory that the launch asked for."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()) + offset


def load_words(
    space: str, address: Value, count: int, kind: type = Float32, only_if: Value = True, bits: int = 32
) -> list[Value]:
    """Loads 1, 2 or 4 words from "global", "shared" or "shared::cluster"; zeros where `only_if` is false.

    Words of fewer `bits` than their `kind` are extended with zeros.
    """
    text = f"ld.{space}{_vector(count)}.{'u' if bits < 32 else 'b'}{bits} {operands(0, count)}, [${count}];"
    if only_if is True:
        return ptx(text, address, returns=[kind] * count)
    return ptx(f"@${count + 1} {text}", address, only_if, updates=[kind(0)] * count)


def store_words(space: str, address: Value, words: Sequence[Value], only_if: Value = True, bits: int = 32) -> None:
    """Stores the low `bits` of 1, 2 or 4 words."""
    text = f"st.{space}{_vector(len(words))}.b{bits} [$0], {operands(1, len(words))};"
    if only_if is True:
        ptx(text, address, *words)
    else:
        ptx(f"@${len(words) + 1} {text}", address, *words, only_if)


def _vector(count: int) -> str:
    return "" if count == 1 else f".v{count}"


def load_bits(space: str, address: Value, dtype: str) -> Value:
    """The bits of one 16- or 32-bit element, for `widen` or `store_bits`."""
    bits = 8 * ELEMENT_BYTES[dtype]
    return ptx(f"ld.{space}.b{bits} $0, [$1];", address, returns=[Int16 if bits == 16 else Float32])[0]


def store_bits(address: Value, bits: Value, only_if: Value) -> None:
    """Stores one element from `load_bits` or `narrow` to global memory."""
    ptx(f"@$2 st.global.b{type(bits).width} [$0], $1;", Int64(address), bits, only_if)


def widen(bits: Value, dtype: str) -> Value:
    """An element's value as a float32."""
    return bits if dtype == "float32" else ptx(f"cvt.f32.{PTX_TYPES[dtype]} $0, $1;", bits, returns=[Float32])[0]


def narrow(value: Value, dtype: str) -> Value:
    """A float32 rounded to `dtype`, as bits."""
    return value if dtype == "float32" else ptx(f"cvt.rn.{PTX_TYPES[dtype]}.f32 $0, $1;", value, returns=[Int16])[0]


def pack(values: Sequence[Value], dtype: str) -> list[Value]:
    """Float32 values rounded to `dtype` and packed into words, the first in the low bits. FP8 saturates."""
    if dtype == "float32":
        return list(values)
    text, count = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;", 4 // ELEMENT_BYTES[dtype]
    if count == 4:
        pair = f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32"
        text = f"{{ .reg .b16 low, high; {pair} low, $2, $1; {pair} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    return [ptx(text, *values[i : i + count], returns=[Int32])[0] for i in range(0, len(values), count)]
