"""Models that write and choose for us: a local one through the engine, or one behind a compatible endpoint."""

from isv_lens.scoring.helper.asking import DATA, Pair, Speaker, Style, Written, prefers, quoted, with_examples
from isv_lens.scoring.helper.local import LocalSpeaker
from isv_lens.scoring.helper.remote import RemoteSpeaker

__all__ = [
    "DATA",
    "LocalSpeaker",
    "Pair",
    "RemoteSpeaker",
    "Speaker",
    "Style",
    "Written",
    "prefers",
    "quoted",
    "with_examples",
]
