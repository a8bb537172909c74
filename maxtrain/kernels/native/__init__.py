"""Optional C++ kernels for CPU, built on first use. Without a compiler, the plain JAX ones run."""
