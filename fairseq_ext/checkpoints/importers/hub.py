"""The files of a Hugging Face model, in a folder or on the hub. No code of the model's is fetched or run."""

import glob
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import yaml
from huggingface_hub import errors, utils

from fairseq_ext.checkpoints.importers.tokenizers import read_json
from fairseq_ext.checkpoints.safe_loading import explaining_failures
from fairseq_ext.checkpoints.store import Weights
from fairseq_ext.utils.errors import UserError

_WEIGHTS = "model.safetensors", "pytorch_model.bin"  # The first is preferred. Either may come in shards.


class _Progress(utils.tqdm):
    """The hub's progress bar, shown only on a terminal and only while it runs."""

    def __init__(self, *args: Any, **how: Any) -> None:
        super().__init__(*args, **how | {"disable": None, "leave": False})


def _read_weights(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError:
            raise UserError(
                f"{path} is damaged, or only a Git LFS pointer; download it again, or run `git lfs pull`"
            ) from None
    with explaining_failures(path):
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(found, dict) or not all(map(torch.is_tensor, found.values())):
        raise UserError(f"{path} holds more than weights; save the model again with `save_pretrained`")
    return found


class Repository:
    """A model's folder. For a name on the hub, files are downloaded when asked for, all from one revision."""

    def __init__(self, name: str) -> None:
        self.name, self.folder, self.revision = name, Path(name), None
        if not self.folder.is_dir():
            self.folder = self._download(["config.json"])
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise UserError(f"{name} has no config.json; name a whole model as `save_pretrained` writes it")
        self.config = read_json(self.folder / "config.json")

    def _download(self, files: Sequence[str]) -> Path:
        wanted = list(map(glob.escape, files))
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=wanted, tqdm_class=_Progress
                )
            )
        except errors.HFValidationError:
            raise UserError(
                f"{self.name} is neither a folder nor a name such as google-t5/t5-small; check its spelling"
            ) from None
        except Exception as error:  # The hub's refusals and its connection's failures share no base class.
            if isinstance(error, OSError) and error.errno:  # The disk is full, or the cache is read-only.
                raise
            raise UserError(
                f"{self.name} is no folder, and the Hugging Face hub did not send it ({type(error).__name__}); "
                "check the name and the connection, and for a private or gated model run `hf auth login`"
            ) from None

    def fetch(self, files: Sequence[str]) -> Path:
        """Return the folder, with those of these files that the model has."""
        return self._download(files) if self.revision else self.folder

    def _licence(self) -> str:
        """Read the licence from the head of the model card."""
        card = self.fetch(["README.md"]) / "README.md"
        try:
            facts = (card.is_file() and huggingface_hub.metadata_load(card)) or {}
        except (ValueError, yaml.YAMLError):
            raise UserError(
                f"the head of {card}, which has the licence, is not valid YAML; mend it"
            ) from None
        stated = facts.get("license_name") or facts.get("license") or "not stated"
        return ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated)

    def origin(self) -> dict[str, str]:
        """Return the model's name and licence, and its revision on the hub. A folder's path is left out."""
        if not self.revision:
            return {"name": self.folder.resolve().name, "licence": self._licence()}
        return {"name": self.name, "licence": self._licence(), "revision": self.revision}

    def _weight_files(self) -> list[str]:
        for name in _WEIGHTS:
            index = f"{name}.index.json"
            if (self.fetch([name, index]) / name).is_file():
                return [name]
            if (self.folder / index).is_file():
                shards = read_json(self.folder / index).get("weight_map", {}).values()
                return sorted({Path(shard).name for shard in shards})
        raise UserError(f"{self.name} has neither {' nor '.join(_WEIGHTS)}; name a model with torch weights")

    def weights(self) -> Weights:
        folder = self.fetch(files := self._weight_files())
        return {name: tensor for file in files for name, tensor in _read_weights(folder / file).items()}
