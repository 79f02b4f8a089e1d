"""An LLM inference engine for CPUs, in Python down to its SIMD kernels."""

from forwardpass.errors import ForwardPassError

__all__ = ["ForwardPassError"]
