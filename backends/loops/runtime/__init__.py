"""From LLVM to a function that can be called."""
