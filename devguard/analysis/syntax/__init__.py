"""Everything that looks at one file alone. Its results are plain data, so they can be cached."""
