"""One file per family: how its layers are put together, and the quirks of its files."""
