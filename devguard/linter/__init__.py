"""The linter. docs/architecture.md describes its layers, and the order of their imports."""
