"""Writes models as GGUF files, quantized or not."""
