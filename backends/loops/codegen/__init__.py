"""From a plan to LLVM."""
