"""The files of the folder that `export --format onnx` writes, apart from its graphs."""

import functools
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json

FORMAT = 3  # 2 added the decoder's attention, and 3 the file of weights and a search graph of fixed width.
DESCRIPTION, SHORTLIST, PROJECTION = "model.json", "shortlist.npz", "projection.npz"
WEIGHTS = "weights.bin"
SEARCHES = {"output": "search", "shortlist": "shortlist-search"}  # the loop around each output graph
SIDES = ("source", "target")


@dataclass(frozen=True)
class Facts:
    """What `model.json` says about the model."""

    precision: str
    max_positions: list[int]  # of the source and the target
    splits_sentences: bool
    pasts: list[list[int]]  # the shape of each piece of the decoder's initial state, without the batch
    length_ratio: float = Decoding.max_len_a
    generation: dict[str, Any] = field(default_factory=dict)  # an imported model's defaults for `translate`


@dataclass(frozen=True)
class Folder:
    """An exported folder whose files have passed their checksums."""

    path: Path
    facts: Facts
    files: list[str]
    codecs: list[Codec]
    format: int


def write_subwords(folder: Path, side: str, codec: Codec) -> str | None:
    """Write a side's subword model, if it has one, and return the file's name."""
    if not codec.model:
        return None
    name = f"{side}.{'bpe' if codec.subwords == 'bpe' else 'spm'}"
    (folder / name).write_bytes(codec.model)
    return name


def describe(folder: Path, codecs: Sequence[Codec], shortlist: Shortlist | None, facts: Facts) -> None:
    """Write the remaining files into a folder that has its graphs."""
    for side, codec in zip(SIDES, codecs, strict=True):
        write_json(folder / f"{side}.json", codec.to_state() | {"model": write_subwords(folder, side, codec)})
    if shortlist:
        np.savez(folder / SHORTLIST, **shortlist._asdict())
    paths = sorted(folder.iterdir())
    sizes = {path.name: path.stat().st_size for path in paths if path.suffix != ".json"}
    checksums = {path.name: _checksum(path) for path in paths}
    write_json(
        folder / DESCRIPTION, {"format": FORMAT, **vars(facts), "files": sizes, "checksums": checksums}
    )


def _checksum(path: Path) -> int:
    """Return a file's CRC-32. Of JSON only the content counts, as git may change its line ends."""
    if path.suffix == ".json":
        return zlib.crc32(json.dumps(json.loads(path.read_bytes())).encode())
    with path.open("rb") as stream:
        parts = iter(lambda: stream.read(1 << 20), b"")
        return functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)


def read_folder(folder: Path) -> Folder:
    if not (path := folder / DESCRIPTION).is_file():
        fix = (
            "name such folders alone, or checkpoints alone"
            if folder.is_file()
            else f"it has no {DESCRIPTION}"
        )
        fix = f"name {folder / 'model.pt'}" if (folder / "model.pt").is_file() else fix
        raise UserError(f"{folder} is not a folder from `export --format onnx`; {fix}")
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {found['format']}, and this release reads up to {FORMAT}; upgrade it"
            )
        facts = Facts(**{each.name: found[each.name] for each in fields(Facts) if each.name in found})
        sizes, checksums = found["files"], found.get("checksums", {})
        for path in (folder / name for name in sizes | checksums):
            if path.name in sizes and path.stat().st_size != sizes[path.name]:
                break
            if path.name in checksums and _checksum(path) != checksums[path.name]:
                break
        else:
            return Folder(
                folder, facts, list(sizes), [_codec(folder, side) for side in SIDES], found["format"]
            )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} is cut short or changed; copy or export the folder again")


def _codec(folder: Path, side: str) -> Codec:
    state = json.loads((folder / f"{side}.json").read_bytes())
    model = state["model"] and (folder / state["model"]).read_bytes()
    return Codec.from_state(state | {"model": model})
