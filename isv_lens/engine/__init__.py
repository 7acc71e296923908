"""Running a model over many texts: read, differentiate, patch, generate."""

from isv_lens.engine.decoding import Request, Sampling, decode
from isv_lens.engine.patching import Patcher
from isv_lens.engine.runner import BatchRunner

__all__ = ["BatchRunner", "Patcher", "Request", "Sampling", "decode"]
