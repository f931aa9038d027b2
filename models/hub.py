"""Finds a model's folder: one that the user names, or a download from the Hugging Face Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.models.gguf_file import parts_of
from npuc.models.settings import Settings

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

# Only data is fetched, and nothing from a repository is run.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
]

Source = str | os.PathLike[str]


class Files:
    """A model's small files are in `folder` from the start. Weights come when asked for."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise NpuError(f"a model is a folder or a Hugging Face name, not {source!r}")
        self.folder, self._repository = Path(os.path.expanduser(source)), None
        if os.path.isdir(self.folder):
            return
        if os.path.isfile(self.folder):
            raise NpuError(
                f"{source} is a file; give the folder that holds config.json, or a .gguf"
            )
        if not isinstance(source, str) or source.count("/") > 1 or source[0] in "./~":
            raise NpuError(f"there is no folder {source}")
        self._repository = source
        with _hub(f"{source} is not a folder, and downloading it from Hugging Face failed") as hub:
            silent = partial(hub.utils.tqdm, disable=True)
            found = hub.snapshot_download(source, allow_patterns=_SMALL_FILES, tqdm_class=silent)
        self.folder = Path(found)

    def weights(self, download: bool) -> list[Path]:
        """The safetensors files. Without `download`, a model from the Hub has none."""
        if self._repository is not None and not download:
            return []
        names = self._weight_names()
        for name in names if self._repository is not None else ():
            with _hub(f"downloading {name} of {self._repository} failed") as hub:
                hub.hf_hub_download(self._repository, name, revision=self.folder.name)
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        on_hub, single = self._repository is not None, (self.folder / SINGLE_FILE).exists()
        if single or not (self.folder / INDEX_FILE).exists():
            return [SINGLE_FILE] if single or on_hub else []
        shards = Settings.read(self.folder / INDEX_FILE).section("weight_map")
        for tensor, shard in shards.values.items():
            if not isinstance(shard, str) or Path(shard).name != shard:
                raise shards.error(tensor, f"must name a file in the same folder, not {shard!r}")
            if not on_hub and not os.path.isfile(self.folder / shard):
                raise shards.error(tensor, f"is in {shard}, which is missing")
        return sorted(set(shards.values.values()))


def gguf_path(source: object) -> Path | None:
    """The file, if the source is one of GGUF: a path, or `owner/repository:file.gguf`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    path = Path(os.path.expanduser(name))
    if not name.lower().endswith(".gguf") or os.path.isdir(path):
        return None
    repository, _, file = name.partition(":")
    if os.path.exists(path) or repository.count("/") != 1 or not file:
        return path
    with _hub(f"downloading {file} of {repository} failed") as hub:
        parts = [hub.hf_hub_download(repository, each) for each in parts_of(file)]
    return Path(parts[0])


@contextmanager
def _hub(failure: str) -> Iterator[Any]:
    import huggingface_hub.utils  # It is slow to import, and a local folder does not need it.

    try:
        yield huggingface_hub
    except Exception as error:  # Its errors, and those of its HTTP library, share no base class.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise NpuError(f"{failure}: {reason}") from None
