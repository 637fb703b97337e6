"""Chooses, applies and verifies fixes."""
