"""Running kernels inside XLA: its FFI, its threads, and compiling and caching machine code."""
