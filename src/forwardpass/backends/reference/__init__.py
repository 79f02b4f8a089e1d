"""The reference back end: every operation at once, in plain NumPy. It is the kernels' oracle."""

from forwardpass.backends.reference.runner import ReferenceRunner

__all__ = ["ReferenceRunner"]
