"""Findings as text, JSON, or the formats of code hosts."""
