"""From a checkpoint to blocks.

A model is built from settings and tensors as GGUF names them. A safetensors checkpoint is first
translated to that form, so each family has one builder, and exporting to GGUF comes for free.
"""
