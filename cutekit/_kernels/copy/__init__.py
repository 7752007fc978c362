"""The copy kernels: by TMA, and by threads for any strides."""
