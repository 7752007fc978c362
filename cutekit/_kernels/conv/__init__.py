"""The convolution: a GEMM kernel whose A is loaded through an im2col plan."""
