"""All that depends on the device: precision, sizes, kernels and graphs."""
