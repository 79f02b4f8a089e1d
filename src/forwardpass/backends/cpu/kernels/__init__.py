"""Python functions that emit the machine code of each operation."""
