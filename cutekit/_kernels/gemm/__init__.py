"""What `gemm_sm90`, `gemm_sm100` and `gemm_warps` share."""
