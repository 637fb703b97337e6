"""The model of devices: where values are, what is current, and the ways into a function."""
