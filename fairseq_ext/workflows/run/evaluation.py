"""Translating a test set with fairseq-generate, one line for each line, and scoring it."""

from argparse import Namespace
from pathlib import Path

from fairseq_ext.api import load
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.lines import warn_of_capped
from fairseq_ext.decoding.pieces import LONGEST_PIECE
from fairseq_ext.plugin.loading import dictionary_of
from fairseq_ext.scoring import Scores, score
from fairseq_ext.utils.defaults import Decoding, length_limit
from fairseq_ext.utils.files import write_text
from fairseq_ext.workflows.commands import execute, script
from fairseq_ext.workflows.progress import DecodingProgress
from fairseq_ext.workflows.run.request import Request

TOKENS_PER_BATCH = Decoding.max_tokens


def generate_command(
    request: Request, data: DataFolder, split: str, training: Namespace, model: Path | None = None
) -> list[str]:
    flags = {
        "--task": "deep_translation",
        "--source-lang": data.source_lang,
        "--target-lang": data.target_lang,
        "--path": (model or request.model).absolute(),
        "--gen-subset": split,
        "--beam": request.beam,
        "--lenpen": request.lenpen,
        "--max-len-a": request.max_len_a,
        "--max-len-b": request.max_len_b,
        "--max-source-positions": LONGEST_PIECE + 1,  # longer lines are skipped here, and cut up afterwards
        "--max-tokens": TOKENS_PER_BATCH,
        "--num-workers": 0,
        "--log-format": "none",
        **({"--user-dir": training.user_dir} if training.user_dir else {}),
    }
    words = [str(word) for pair in flags.items() for word in pair]
    switches = [
        "--skip-invalid-size-inputs-valid-test",
        "--max-len-by-sentence",
        *(["--cpu"] if training.cpu else []),
    ]
    return [script("fairseq-generate"), str(data.path.absolute()), *words, *switches]


def _translate_skipped(
    request: Request, data: DataFolder, split: str, lines: list[int], model: Path, cpu: bool
) -> list[str]:
    """Our translator cuts an over-long line into pieces, from the raw text as `prepare` may have shortened it."""
    codec, sources = data.source_codec, data.sources(split)
    if not codec.subwords:  # such a codec reads text that is already split, and `sources` has joined it
        dictionary = dictionary_of(codec.symbols)
        sources = [dictionary.string(ids) for ids in data.source_ids(split)]
    wanted = set(lines)
    others_blank = [source if index in wanted else "" for index, source in enumerate(sources)]
    translator = load(model, data=data.path, device="cpu" if cpu else None)
    search = {name: getattr(request, name) for name in ("beam", "lenpen", "max_len_a", "max_len_b")}
    found = translator.translate(others_blank, split=False, protect=False, **search)
    return [found[index] for index in lines]


def evaluate(
    request: Request,
    data: DataFolder,
    split: str,
    command: list[str],
    lock: int,
    model: Path | None = None,
    stage: str = "",
) -> Scores:
    """The log and the translations go to the run's folder, or to `stage` within it."""
    (out := request.out / stage).mkdir(exist_ok=True)
    source_ids, codec = data.source_ids(split), data.target_codec
    log, progress = out / f"generate-{split}.log", DecodingProgress(split, len(source_ids))
    log.unlink(missing_ok=True)
    execute(command, log, progress, {}, lock)

    limits = [length_limit(len(ids), request.max_len_a, request.max_len_b) for ids in source_ids]
    warn_of_capped(
        sorted(index + 1 for index, pieces in progress.hypotheses.items() if len(pieces) >= limits[index]),
        split,
    )
    dictionary = dictionary_of(codec.symbols)
    found = {
        index: codec.decode([dictionary.index(piece) for piece in pieces])
        for index, pieces in progress.hypotheses.items()
    }
    found |= {index: "" for index, ids in enumerate(source_ids) if len(ids) == 1}  # only the end symbol
    if skipped := [index for index in range(len(source_ids)) if index not in found]:
        texts = _translate_skipped(
            request, data, split, skipped, model or request.model, cpu="--cpu" in command
        )
        found |= zip(skipped, texts, strict=True)
    hypotheses = [found[index] for index in range(len(source_ids))]
    write_text(out / f"{split}.hyp.{data.target_lang}", "".join(line + "\n" for line in hypotheses))
    return score(
        hypotheses, data.references(split), data.target_lang, request.protocols, lowercase=codec.lowercase
    )
