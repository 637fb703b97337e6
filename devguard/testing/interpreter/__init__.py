"""Runs a kernel on Triton's interpreter, corrected where that differs from the compiler."""
