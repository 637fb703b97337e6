"""Findings as text, JSON, GitHub annotations or SARIF."""
