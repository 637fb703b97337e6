"""Finds, fixes and guards kernel launches that would run on the wrong GPU."""

__version__ = "0.1.0"
