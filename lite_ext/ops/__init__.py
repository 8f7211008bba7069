"""The fused Laplacian penalty: input validation, autograd, and a kernel for each device."""
