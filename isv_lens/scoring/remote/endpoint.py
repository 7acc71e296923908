"""Where a remote model is, and which key may go there."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import openai
from pydantic import SecretStr

from isv_lens.core.errors import InputError
from isv_lens.scoring.remote.errors import EndpointError

OPENAI_URL = "https://api.openai.com/v1"
_PLACEHOLDER = "no-key"  # local servers need none, but the SDK does


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: SecretStr
    role: str  # judge, helper, model or other. Each has its own key, since they may be on different hosts

    @classmethod
    def find(cls, base_url: str | None, api_key: str | None, role: str = "judge") -> "Endpoint":
        url = _checked((os.environ.get("OPENAI_BASE_URL") or OPENAI_URL) if base_url is None else base_url, role)
        return cls(url, SecretStr((api_key or os.environ.get(_key_variable(url, role), "")).strip()), role)

    @property
    def key_variable(self) -> str:
        return _key_variable(self.url, self.role)

    def connect(self, timeout: float) -> openai.OpenAI:
        """Makes no call."""
        if _is_openai(self.url) and not self.key:
            raise EndpointError(
                f"The {self.role} needs a key: set OPENAI_API_KEY, or give another endpoint with --{self.role}-url."
            )
        # The HTTP library would quote a key that cannot be a header.
        if not re.fullmatch("[!-~]*", self.key.get_secret_value()):
            raise EndpointError(f"The {self.role}'s key holds a space or an odd character. Check {self.key_variable}.")
        return openai.OpenAI(
            base_url=self.url,
            api_key=self.key.get_secret_value() or _PLACEHOLDER,
            timeout=timeout,
            max_retries=0,
            default_headers=None if _is_openai(self.url) else self._own_headers(),  # type: ignore[arg-type]
        )

    def redact(self, text: str) -> str:
        """Servers may quote the key back."""
        return text.replace(self.key.get_secret_value(), "[key]") if self.key else text

    def _own_headers(self) -> dict[str, str | openai.Omit]:
        """The SDK adds the OpenAI account's headers from the environment, whatever the endpoint."""
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        names = [name for name in ("OpenAI-Organization", "OpenAI-Project", *custom) if name.lower() != "authorization"]
        own = {"Authorization": f"Bearer {self.key.get_secret_value() or _PLACEHOLDER}"}
        return {**dict.fromkeys(filter(None, names), openai.Omit()), **own}


def _is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def _key_variable(url: str, role: str) -> str:
    return "OPENAI_API_KEY" if _is_openai(url) else f"ISV_LENS_{role.upper()}_KEY"


def _checked(url: str, role: str) -> str:
    """The errors do not quote `url`, which may hold a secret."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        sound = False
    if not sound:
        raise InputError(f"The {role}'s URL must look like http://127.0.0.1:8080/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"The {role}'s URL is recorded, so it takes no password or query. Set {_key_variable('', role)}."
        )
    return parts.geturl().rstrip("/")
