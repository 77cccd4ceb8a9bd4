"""The folder that `export --format onnx` writes, and opening it without torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.corpus.codec import Codec
from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json

FORMAT = 1
DESCRIPTION, SHORTLIST, PROJECTION = "model.json", "shortlist.npz", "projection.npz"
SEARCHES = {"output": "search", "shortlist": "shortlist-search"}  # the loop around each output graph
SIDES = ("source", "target")


def describe(folder: Path, codecs: Sequence[Codec], shortlist: Shortlist | None, **facts: Any) -> None:
    """Write all but the graphs, which are there already."""
    for side, codec in zip(SIDES, codecs, strict=True):
        name = codec.model and f"{side}.{'bpe' if codec.subwords == 'bpe' else 'spm'}"
        if name and codec.model:
            (folder / name).write_bytes(codec.model)
        write_json(folder / f"{side}.json", codec.to_state() | {"model": name})
    if shortlist:
        np.savez(folder / SHORTLIST, **shortlist._asdict())
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.suffix != ".json"}
    write_json(folder / DESCRIPTION, {"format": FORMAT, **facts, "files": sizes})


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        fix = (
            f"name {folder / 'model.pt'}"
            if (folder / "model.pt").is_file()
            else "name such folders alone, or checkpoints alone"
        )
        raise UserError(f"{folder} is not a folder from `export --format onnx`; {fix}")
    try:
        found = json.loads((folder / DESCRIPTION).read_bytes())
        newer = found["format"] > FORMAT
        if not newer and all((folder / name).stat().st_size == size for name, size in found["files"].items()):
            return found | {"codecs": [_codec(folder, side) for side in SIDES]}
    except (ValueError, KeyError, TypeError, AttributeError):
        newer = False
    if newer:
        raise UserError(
            f"{folder} has format {found['format']}, and this release reads up to {FORMAT}; upgrade it"
        )
    raise UserError(f"a file of {folder} is cut short or changed; copy or export it again")


def _codec(folder: Path, side: str) -> Codec:
    state = json.loads((folder / f"{side}.json").read_bytes())
    model = state["model"] and (folder / state["model"]).read_bytes()
    return Codec.from_state(state | {"model": model, "whole": tuple(state.get("whole", ()))})


def open_folders(folders: Sequence[Path], data: object, device: str | None, precision: str) -> LineTranslator:
    descriptions = list(map(read_description, folders))
    first = descriptions[0]
    if data is not None or device not in (None, "cpu"):
        raise UserError(
            "an ONNX folder has its own vocabulary and runs on the CPU; drop --data and the device"
        )
    for folder, own in zip(folders, descriptions, strict=True):
        if precision not in ("float32", own["precision"]):
            raise UserError(
                f"{folder} was exported in {own['precision']}; drop the flag, or export with --int8"
            )
        if own["codecs"] != first["codecs"]:
            raise UserError(
                f"{folders[0]} and {folder} have different vocabularies; export models of one folder"
            )

    from fairseq_ext.decoding.onnx_engine import OnnxEngine

    engine = OnnxEngine(folders, descriptions)
    if all(SHORTLIST in own["files"] for own in descriptions):
        engine.shortlist = Shortlist(**np.load(folders[0] / SHORTLIST))
    return LineTranslator(first["codecs"][0], first["codecs"][1], engine, first["splits_sentences"])
