"""The fast back end: records a model into a program of generated kernels and replays it."""
