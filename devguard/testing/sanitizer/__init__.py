"""`pytest --devguard`: turns a suite of one-GPU tests into a check of every launch it reaches."""
