"""What names and expressions mean, across modules, and where a value goes."""
