"""What the driver's error codes mean when `cuTensorMapEncode*` returns them."""

from typing import NamedTuple

INVALID_VALUE = 1

_STICKY = (
    "The error came from earlier: a kernel before this call {}, and CUDA has returned that error from every call "
    "since. Run with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the kernel."
)
_NO_CONTEXT = (
    "The error came from earlier: this thread has no live CUDA context. Call cudaSetDevice (torch.cuda.set_device) "
    "in it before building descriptors."
)
_NO_TMA = "This GPU or driver has no TMA, which needs sm_90 or later and CUDA 12."
_REFUSED = (
    "The driver refused an argument. The usual causes are a stride or an address that is not a multiple of 16 bytes, "
    "an empty tensor, a box over 256 long, and rows wider than the swizzle. Give the descriptor's fields to see which."
)


class Code(NamedTuple):
    """A `CUresult`."""

    name: str  # after CUDA_ERROR_
    words: str  # as cuGetErrorString has it
    meaning: str


CODES = {
    INVALID_VALUE: Code("INVALID_VALUE", "invalid argument", _REFUSED),
    2: Code("OUT_OF_MEMORY", "out of memory", "The error came from earlier: CUDA ran out of memory while it started."),
    3: Code("NOT_INITIALIZED", "initialization error", _NO_CONTEXT),
    4: Code("DEINITIALIZED", "driver shutting down", _NO_CONTEXT),
    100: Code("NO_DEVICE", "no CUDA-capable device", "This process sees no GPU. Check CUDA_VISIBLE_DEVICES."),
    201: Code("INVALID_CONTEXT", "invalid device context", _NO_CONTEXT),
    214: Code("ECC_UNCORRECTABLE", "uncorrectable ECC error", _STICKY.format("met a memory fault in the hardware")),
    500: Code("NOT_FOUND", "named symbol not found", "The driver lacks this function. TMA needs one for CUDA 12."),
    700: Code("ILLEGAL_ADDRESS", "an illegal memory access", _STICKY.format("used an illegal address")),
    702: Code("LAUNCH_TIMEOUT", "the launch timed out", _STICKY.format("timed out")),
    709: Code("CONTEXT_IS_DESTROYED", "context is destroyed", _NO_CONTEXT),
    710: Code("ASSERT", "device-side assert", _STICKY.format("failed an assertion")),
    714: Code("HARDWARE_STACK_ERROR", "hardware stack error", _STICKY.format("damaged its stack")),
    715: Code("ILLEGAL_INSTRUCTION", "an illegal instruction", _STICKY.format("ran an illegal instruction")),
    716: Code("MISALIGNED_ADDRESS", "misaligned address", _STICKY.format("used a misaligned address")),
    717: Code(
        "INVALID_ADDRESS_SPACE", "operation not supported on global", _STICKY.format("used the wrong address space")
    ),
    718: Code("INVALID_PC", "invalid program counter", _STICKY.format("jumped to an invalid address")),
    719: Code("LAUNCH_FAILED", "unspecified launch failure", _STICKY.format("failed")),
    801: Code("NOT_SUPPORTED", "operation not supported", _NO_TMA),
    999: Code(
        "UNKNOWN", "unknown error", "The error came from earlier, or from the driver itself. See dmesg for Xids."
    ),
}
# The longest come first, since one spelling can begin another.
SPELLINGS = dict(
    sorted(
        ((text, number) for number, code in CODES.items() for text in (f"CUDA_ERROR_{code.name}", code.words)),
        key=lambda spelling: -len(spelling[0]),
    )
)


def meaning(number: int) -> str:
    """A known code, in words."""
    return f"Error {number} is CUDA_ERROR_{CODES[number].name}. {CODES[number].meaning}"
