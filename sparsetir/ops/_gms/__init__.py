"""The fused gather, matmul and scatter behind RGCN and sparse convolution."""
