"""The tokeniser files of a Hugging Face model: each side's SentencePiece model, and the symbol of each row."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor

from fairseq_ext.text.subwords.learning import load_sentencepiece
from fairseq_ext.utils.defaults import SPECIALS
from fairseq_ext.utils.errors import UserError

# M2M-100's tags follow its vocabulary in this order, which its files do not record.
_M2M_LANGUAGES = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi "
    "hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl "
    "ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}


class Side(NamedTuple):
    """The tokeniser of the source or of the target."""

    model: bytes  # SentencePiece's
    rows: dict[str, int]  # each symbol's row in the model's embeddings
    tags: list[str]  # the symbols that are no text


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise UserError(f"{path} is missing; save the model's tokeniser beside its weights")
        return {}
    try:
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    except ValueError:
        pass
    raise UserError(f"{path} is not a JSON object; download or save the model again")


def _rows(path: Path) -> dict[str, int]:
    rows = read_json(path, required=True)
    if not rows or not all(isinstance(row, int) and row >= 0 for row in rows.values()):
        raise UserError(f"{path} is damaged; download or save the model again")
    return rows


def _pieces(model: bytes) -> list[str]:
    processor = SentencePieceProcessor(model_proto=model)
    return processor.id_to_piece(list(range(processor.get_piece_size())))


def _added(
    folder: Path, settings: dict[str, Any], fast: dict[str, Any], known: dict[str, int]
) -> dict[str, int]:
    """Return the rows of the special symbols that were added to the tokeniser, and refuse added words."""
    listed = [entry | {"id": int(row)} for row, entry in settings.get("added_tokens_decoder", {}).items()]
    added = [each for each in fast.get("added_tokens", listed) if each["content"] not in known]
    for word in (each["content"] for each in added if not each["special"]):
        raise UserError(
            f"the tokeniser in {folder} has added words, such as {word!r}, which import lacks; use its base model"
        )
    return {each["content"]: each["id"] for each in added}


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the steps of the normaliser in a tokenizer.json."""
    if step and step["type"] == "Sequence":
        for inner in step["normalizers"]:
            yield from _steps(inner)
    elif step:
        yield step


def _rebuilt(fast: dict[str, Any], path: Path) -> bytes:
    """Make again the SentencePiece model that a tokenizer.json was converted from. transformers 5 saves no other."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, proto = fast["model"], ModelProto()
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
    else:  # SentencePiece merges first whichever pair has the highest score, and those fall with the row.
        proto.trainer_spec.model_type = proto.trainer_spec.BPE
        scores = {piece: -row for piece, row in model["vocab"].items()}
    special = {each["content"] for each in fast["added_tokens"]}
    for piece, score in scores.items():
        entry = proto.pieces.add(piece=piece, score=score)
        entry.type = (
            entry.UNKNOWN if piece == "<unk>" else entry.CONTROL if piece in special else entry.NORMAL
        )
    for step in _steps(fast["normalizer"]):
        if step["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] != "Strip" and step.get("pattern") != {
            "Regex": " {2,}"
        }:  # SentencePiece does both.
            raise UserError(
                f"{path} has a {step['type']} normaliser, which import lacks; add the .model file"
            )
    if model.get("byte_fallback"):
        raise UserError(f"{path} has byte fallback, which import lacks; add the tokeniser's .model file")
    return proto.SerializeToString()


def _one_model(folder: Path, name: str, settings: dict[str, Any], nllb: bool) -> Side:
    """Read the tokeniser of T5 or of NLLB, from the SentencePiece model `name`, tokenizer.json, or both."""
    has_model = (folder / name).is_file()
    fast = read_json(folder / "tokenizer.json", required=not has_model)
    model = load_sentencepiece(folder / name)[1] if has_model else _rebuilt(fast, folder / "tokenizer.json")
    extra = settings.get("additional_special_tokens") or []
    if not fast:  # NLLB's rows are fairseq's, and its tags follow them. T5's sentinels are never written.
        symbols = [*SPECIALS, *_pieces(model)[3:], *map(str, extra)] if nllb else _pieces(model)
        rows = {symbol: row for row, symbol in enumerate(dict.fromkeys(symbols))}
    elif isinstance(listed := fast["model"]["vocab"], dict):
        rows = listed
    else:
        rows = {piece: row for row, (piece, _) in enumerate(listed)}
    added = _added(folder, settings, fast, rows)
    tags = [*added, *(each["content"] for each in fast.get("added_tokens", ())), *map(str, extra)]
    return Side(model, rows | added, [tag for tag in dict.fromkeys(tags) if tag in rows or tag in added])


def t5(folder: Path, settings: dict[str, Any]) -> tuple[Side, Side]:
    side = _one_model(folder, "spiece.model", settings, nllb=False)
    return side, side


def nllb(folder: Path, settings: dict[str, Any]) -> tuple[Side, Side]:
    if settings.get("legacy_behaviour"):
        raise UserError(
            f"the tokeniser in {folder} puts the language last (legacy_behaviour), which import lacks; "
            "switch that off if the model was not trained with it"
        )
    side = _one_model(folder, "sentencepiece.bpe.model", settings, nllb=True)
    return side, side


def m2m_100(folder: Path, settings: dict[str, Any]) -> tuple[Side, Side]:
    rows = _rows(folder / "vocab.json")
    codes = _M2M_LANGUAGES[settings.get("language_codes", "m2m100")].split()
    tags = {f"__{code}__": row for row, code in enumerate(codes, len(rows))}
    tags |= _added(folder, settings, {}, rows | tags)
    side = Side(load_sentencepiece(folder / "sentencepiece.bpe.model")[1], rows | tags, list(tags))
    return side, side


def marian(folder: Path, settings: dict[str, Any]) -> tuple[Side, Side]:
    sides = []
    for side in "source", "target":
        own = side == "target" and settings.get("separate_vocabs")
        rows = _rows(folder / ("target_vocab.json" if own else "vocab.json"))
        added = {} if own else _added(folder, settings, {}, rows)
        tags = [symbol for symbol in rows if symbol.startswith(">>") and symbol.endswith("<<")]
        sides.append(Side(load_sentencepiece(folder / f"{side}.spm")[1], rows | added, [*tags, *added]))
    return sides[0], sides[1]
