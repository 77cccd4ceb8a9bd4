"""Tokenisers of each family, as transformers builds and saves them from small SentencePiece models."""

import io
import json

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from fairseq_ext.corpus.synthetic import sentence_pairs

FAMILIES = "t5", "marian", "marian-tags", "marian-separate", "m2m_100", "nllb"
NLLB_CODES = [
    "arb_Arab",
    "deu_Latn",
    "eng_Latn",
    "fra_Latn",
    "kor_Hang",
    "nno_Latn",
    "nob_Latn",
    "zho_Hans",
    "zho_Hant",
]
T5_TASKS = {
    f"translation_en_to_{code}": {
        "prefix": f"translate English to {name}: ",
        "num_beams": 4,
        "max_length": 60,
    }
    for code, name in (("de", "German"), ("fr", "French"))
}
_ALPHABET = "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789 .,:;!?'\"()-/%"


def _learn(path, lines, size, **options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, _ALPHABET]),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = SentencePieceProcessor(model_proto=model.getvalue())
    return processor.id_to_piece(list(range(3, processor.get_piece_size())))


def _write_rows(path, symbols):
    rows = {symbol: row for row, symbol in enumerate(dict.fromkeys(symbols))}
    path.write_text(json.dumps(rows))
    return rows


def _marian(family, folder, sources, targets, size):
    from transformers import MarianTokenizer

    files = [folder / name for name in ("source.spm", "target.spm", "vocab.json", "target_vocab.json")]
    source, target = _learn(files[0], sources, size), _learn(files[1], targets, size)
    tags = [">>deu<<", ">>fra<<", ">>cmn_Hans<<", ">>cmn_Hant<<"] * (family == "marian-tags")
    separate = family == "marian-separate"
    # As in OPUS-MT, the order is not SentencePiece's, a few pieces are missing, and the padding comes last.
    pieces = sorted({*source[:30], *source[32:], *(() if separate else target)})
    rows = [_write_rows(files[2], ["</s>", "<unk>", *tags, *pieces, "<pad>"])] * 2
    if separate:
        rows[1] = _write_rows(files[3], ["</s>", "<unk>", *sorted(target), "<pad>"])
    tokenizer = MarianTokenizer(
        *map(str, files[: 3 + separate]),
        separate_vocabs=separate,
        source_lang="en",
        target_lang="mul" if tags else "de",
    )
    pad = rows[1]["<pad>"]
    config = {"model_type": "marian", "vocab_size": len(rows[0]), "decoder_vocab_size": len(rows[1])}
    return tokenizer, config | {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}


def save_tokenizer(family, folder, pairs=None, size=150):
    """Save a tokeniser for English and German in `folder`. Returns it, and the part of config.json that it settles."""
    from transformers import M2M100Tokenizer, NllbTokenizer, T5Tokenizer

    sources, targets = zip(*(pairs or sentence_pairs(200, seed=0)), strict=True)
    (raw := folder / "raw").mkdir(parents=True)
    if family.startswith("marian"):
        tokenizer, config = _marian(family, raw, sources, targets, size)
    elif family == "t5":
        _learn(raw / "spiece.model", sources + targets, size, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        tokenizer = T5Tokenizer.from_pretrained(raw, extra_ids=4)
        config = {"model_type": "t5", "vocab_size": len(tokenizer) + 4, "task_specific_params": T5_TASKS}
        config |= {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
    else:
        pieces = _learn(raw / "sentencepiece.bpe.model", sources + targets, size, model_type="bpe")
        if family == "nllb":
            tokenizer = NllbTokenizer.from_pretrained(raw, src_lang="eng_Latn", tgt_lang="deu_Latn")
            tokenizer.add_special_tokens({"extra_special_tokens": NLLB_CODES})
            tokenizer.src_lang, rows = "eng_Latn", len(tokenizer) + 2
        else:
            rows = (
                len(_write_rows(raw / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])) + 108
            )
            files = str(raw / "vocab.json"), str(raw / "sentencepiece.bpe.model")
            tokenizer = M2M100Tokenizer(*files, src_lang="en", tgt_lang="de")
        config = {"model_type": "m2m_100", "vocab_size": rows}
        config |= {"pad_token_id": 1, "decoder_start_token_id": 2, "eos_token_id": 2}
    tokenizer.save_pretrained(folder)
    return tokenizer, config
