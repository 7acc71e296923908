"""The options that name a helper model, which `data make` and `behaviours` share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from isv_lens.core.config import Config, UserPath, option
from isv_lens.core.errors import InputError
from isv_lens.core.provenance import name_to_share

if TYPE_CHECKING:
    from isv_lens.scoring.helper import Speaker

DEFAULT_HELPER = "smollm2-1.7b"
_PANEL = "Helper"


class HelperOptions(Config):
    helper: Any = option(
        None, "A local model, as for --model; or a name at --helper-url.", _PANEL, shown=DEFAULT_HELPER
    )
    helper_url: str | None = option(
        None, "A compatible endpoint. The key is OPENAI_API_KEY for OpenAI, and else ISV_LENS_HELPER_KEY.", _PANEL
    )
    max_calls: int = option(
        10_000, "Stop after this many to the helper or to either model, with all replies kept.", _PANEL, ge=1
    )
    concurrency: int = option(8, "The most calls at once to an endpoint.", _PANEL, ge=1)
    cache: UserPath | None = option(None, "The folder of finished calls.", _PANEL, shown="in the user's cache")

    @property
    def cache_folder(self) -> Path:
        return self.cache or platformdirs.user_cache_path("isv-lens") / "helper"

    def at_endpoint(self, name: Any, url: str, role: str, progress: bool) -> "Speaker":
        from isv_lens.scoring.helper import RemoteSpeaker

        if not isinstance(name, str) or not name.strip():
            raise InputError(f"--{role}-url needs the name of the model there: give --{role}.")
        return RemoteSpeaker(name, url, role, self.cache_folder, self.max_calls, self.concurrency, progress)

    def build_helper(self, device: Any, dtype: Any, batch_tokens: int | None, progress: bool) -> "Speaker":
        """Loads no weights, and makes no call."""
        from isv_lens.analyses.diff.candidate import Candidate
        from isv_lens.scoring.helper import LocalSpeaker

        if self.helper_url is not None:
            return self.at_endpoint(self.helper, self.helper_url, "helper", progress)
        model = Candidate.of(DEFAULT_HELPER if self.helper is None else self.helper, device, dtype)
        settings = {"name": name_to_share(os.fspath(model.name))}
        return LocalSpeaker(settings, model.load, self.cache_folder, batch_tokens=batch_tokens, progress=progress)
