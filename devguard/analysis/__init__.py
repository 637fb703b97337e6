"""Turns source files into facts, and facts into verdicts."""
