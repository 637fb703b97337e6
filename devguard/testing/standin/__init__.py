"""Two devices for a machine that has fewer: a phantom beside one GPU, or two simulated ones."""
