"""All raw pointers and LLVM IR: vectors, and the micro-kernels for each instruction set and dtype."""
