"""What a model computes: shared blocks, one small file per family, and their loading."""
