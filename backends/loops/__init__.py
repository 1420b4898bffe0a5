"""The loop compiler: turns elementwise work, reductions and indexing into SIMD kernels."""
