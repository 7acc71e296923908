"""Running a model over many texts: read, differentiate, patch, generate."""

from isv_lens.engine.decoding import decode
from isv_lens.engine.guards import full_precision
from isv_lens.engine.live_batch import Request, Sampling
from isv_lens.engine.passes import Output, Pass
from isv_lens.engine.patching import Patcher
from isv_lens.engine.runner import BatchRunner

__all__ = ["BatchRunner", "Output", "Pass", "Patcher", "Request", "Sampling", "decode", "full_precision"]
