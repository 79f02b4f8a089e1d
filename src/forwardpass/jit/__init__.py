"""A vector language over LLVM IR, with its compiler and cache."""
