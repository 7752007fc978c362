"""The kernels, one package for each operator, assembled from `cutekit.device`."""
