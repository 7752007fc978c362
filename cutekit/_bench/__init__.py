"""The suites of `cutekit bench`. Each module here yields `Case`s from `cases(all_peers)`."""

# Each group's module.
GROUPS = {
    "large": "gemm",
    "mid": "gemm",
    "decode": "gemm",
    "deep": "gemm",
    "unaligned": "gemm",
    "models": "gemm",
    "random": "gemm",
    "fp8-tensor": "fp8",
    "fp8-row": "fp8",
    "fp8-block": "fp8",
    "attention": "attention",
    "attention-decode": "attention",
    "attention-fp8": "attention",
    "attention-fp8-prefill": "attention",
    "attention-fp8-varlen": "attention",
    "batched": "batched",
    "float32": "batched",
    "float64": "batched",
    "quantize": "quantize",
    "quantize-two-pass": "quantize",
    "copy": "copies",
    "conv": "conv",
}
