"""A run, from the named files to their findings."""
