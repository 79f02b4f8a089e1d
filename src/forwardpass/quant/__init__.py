"""Block formats, each described once, and the quantizers."""
