"""Where this machine's models lie. A result holds only a folder's last name, so the path is kept here, in private."""

import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs
from huggingface_hub import try_to_load_from_cache

from isv_lens.core.errors import InputError, StorageError
from isv_lens.core.provenance import HUB_ID, ModelInfo, digest
from isv_lens.core.storage import write_atomically

FOLDER_VARIABLE = "ISV_LENS_LOCATIONS"
_CONFIGS = ("config.json", "adapter_config.json")


def absolute(source: str) -> str:
    """A folder's path from anywhere; a hub id as it is."""
    path = os.path.expanduser(source)  # noqa: PTH111 (never raises)
    return os.path.abspath(path) if os.path.isdir(path) else source  # noqa: PTH100, PTH112 (a link keeps its name)


def remember(info: ModelInfo, source: str, adapter: str | None) -> None:
    """Note the whole names of a model and its adapter, where `info` does not say enough to find them again."""
    if (source, adapter) == (info.name, info.adapter) and ("/" in source or not _downloaded(source)):
        return
    file, record = _records(info) / f"{info.short_id}.json", json.dumps([source, adapter])
    with suppress(OSError, StorageError):  # without a cache folder, a command asks for --model
        if not file.exists() or file.read_text() != record:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(file, record.encode())


def locate(info: ModelInfo) -> tuple[str, str | None]:
    """The hub id or folder of a stored result's model, and that of its adapter.

    A folder's last name is never passed on, since it could be an alias or a stranger's hub id.
    """
    # The others have the same weights and name: the same model under other library versions, or else refused later.
    for file in sorted(_records(info).glob("*.json"), key=lambda file: file.stem != info.short_id):
        with suppress(OSError, ValueError, TypeError):
            source, adapter = json.loads(file.read_text())
            if all(Path(name).is_dir() for name in (source, adapter) if name and Path(name).is_absolute()):
                return source, adapter
    # Format 1 spelt a relative folder like a hub id, but only a hub id has a revision or is in the hub's cache.
    on_hub = info.revision or (HUB_ID.fullmatch(info.name) and (info.identity or _downloaded(info.name)))
    source = info.name if on_hub else _named_folder(info, "name", "--model")
    if info.adapter is None or (HUB_ID.fullmatch(info.adapter) and (info.identity or _downloaded(info.adapter))):
        return source, info.adapter
    return source, _named_folder(info, "adapter", "--model and --adapter")


def _named_folder(info: ModelInfo, field: str, options: str) -> str:
    if (folder := info._folders.get(field)) and Path(path := absolute(folder)).is_dir():
        return path
    name = getattr(info, field)
    raise InputError(f"This was made with {name}, whose folder is not known on this machine. Give {options}.")


def _records(info: ModelInfo) -> Path:
    folder = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("isv-lens") / "locations"
    return Path(folder).expanduser() / digest([info.fingerprint, info.name, info.adapter])


def _downloaded(name: str) -> bool:
    with suppress(ValueError):  # not even spelt like a hub id
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in _CONFIGS)
    return False
