"""An imported model's token ids, directions and generation settings, against transformers."""

import gzip
import json
import random
import shutil

import huggingface_hub as hub
import pytest

from fairseq_ext.checkpoints.importers.text import FILES, read_text
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import BOS, EOS, PAD, UNK
from fairseq_ext.utils.errors import UserError
from tests.pretrained.saved_tokenizers import FAMILIES, NLLB_CODES, save_tokenizer

pytestmark = pytest.mark.slow  # Importing transformers takes seconds.
PUBLISHED = "google-t5/t5-small", "google/flan-t5-small"
BITS = [
    *"\x00\x01\x07\t\x1b\x7f\xa0\xad\u200b\u2003\u3000\ufeff\u202e\ufffd▁⁇ﬁ²…ß  ",
    *["😀", "👩‍👩‍👧", "🇩🇪", "漢字", "ไทย", "नमस्ते", "العربية", "한글", "e\u0301", "Ｆｕｌｌ"],
    *["the", "Haus", "1000", "{x}", "<b>"],
]


def dirty(*more):
    draw = random.Random(0)
    return ["".join(draw.choices([*BITS, *more], k=draw.randint(1, 8))) for _ in range(1000)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By family or by published name: the folder, transformers' tokeniser and the configuration."""
    AutoTokenizer = pytest.importorskip("transformers").AutoTokenizer

    found = {}

    def get(name):
        if name not in found and name in PUBLISHED:
            if hub.constants.HF_HUB_OFFLINE and not hub.try_to_load_from_cache(name, "spiece.model"):
                pytest.skip(f"HF_HUB_OFFLINE is set, and {name} is not in the cache")
            folder = tmp_path_factory.mktemp("published")
            shutil.copytree(
                hub.snapshot_download(name, allow_patterns=["config.json", *FILES]),
                folder,
                ignore=shutil.ignore_patterns("*.safetensors"),
                dirs_exist_ok=True,
            )
            config = json.loads((folder / "config.json").read_text())
            found[name] = folder, AutoTokenizer.from_pretrained(folder), config
        elif name not in found:
            folder = tmp_path_factory.mktemp(name)
            found[name] = folder, *save_tokenizer(name, folder)
        return found[name]

    return get


def text_of(saved, name, source="en", target="de", prefix=None, **settings):
    folder, _, config = saved(name)
    return read_text(folder, config | settings, source, target, name, prefix)


def their_ids(text, side, lines):
    codec, rows = text.codecs[side], text.rows[side]
    return [[rows[id_] for id_ in (*codec.prefix_ids, *ids, EOS)] for ids in codec.encode(lines)]


def assert_same_ids(saved, name, sources, targets):
    text, tokenizer = text_of(saved, name), saved(name)[1]
    lead = "translate English to German: " if "t5" in name else ">>deu<< " * (name == "marian-tags")
    expected = tokenizer([lead + line for line in sources], text_target=targets)
    space = tokenizer.convert_tokens_to_ids("▁")
    for side, (lines, rows) in enumerate([(sources, expected.input_ids), (targets, expected.labels)]):
        if name == "nllb":  # Its fast tokeniser keeps a space at the end, which NLLB never saw in training.
            rows = [row[:-2] + row[-1:] if row[-2] == space else row for row in rows]
        assert their_ids(text, side, lines) == rows


@pytest.mark.parametrize("name", [*FAMILIES, *PUBLISHED])
def test_ids_on_newstest2014(saved, corpora, name):
    files = (corpora / f"wmt/plain/en-de/newstest2014.{code}.gz" for code in ("en", "de"))
    sides = [gzip.decompress(file.read_bytes()).decode().split("\n")[:-1] for file in files]
    assert list(map(len, sides)) == [3003, 3003]
    assert_same_ids(saved, name, *sides)


@pytest.mark.parametrize("name", [*FAMILIES, *PUBLISHED])
def test_ids_on_dirty_text(saved, name):
    assert_same_ids(saved, name, dirty(), dirty())


@pytest.mark.parametrize(("family", "file"), [("t5", "spiece.model"), ("nllb", "sentencepiece.bpe.model")])
def test_either_file_of_a_tokeniser_will_do(saved, tmp_path, family, file):
    """With a joiner after an accent, as here, transformers' fast tokenisers depart from SentencePiece."""
    folder, _, config = saved(family)
    assert not (folder / file).exists()
    shutil.copy(folder / "raw" / file, tmp_path)
    tags = ["<mask>", *NLLB_CODES] * (family == "nllb")
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": tags}))
    original, rebuilt, lines = (
        read_text(tmp_path, config, "en", "de", ""),
        text_of(saved, family),
        dirty("\u200d"),
    )
    found = [[row[1:] for row in their_ids(each, 1, lines)] for each in (original, rebuilt)]
    assert found[0] == found[1]
    assert [each.prefix for each in original.codecs] == [each.prefix for each in rebuilt.codecs]


@pytest.mark.parametrize("family", FAMILIES)
def test_special_symbols_in_the_text_stay_text(saved, family):
    """transformers would end the sentence at a literal </s>, and switch language at a literal tag."""
    codec = text_of(saved, family).codecs[0]
    (ids,) = codec.encode([">>fra<< </s> <s> <pad> fra_Latn __fr__ <extra_id_0> <mask> madeupword0000"])
    assert min(ids) >= UNK
    assert not {codec.symbols[id_ - 4] for id_ in ids if id_ > UNK} & {*codec.language_tags, "madeupword0000"}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_is_kept_and_text_comes_back(saved, family):
    text, config = text_of(saved, family), saved(family)[2]
    target, rows = text.codecs[1], text.rows[1]
    size = config.get("decoder_vocab_size", config["vocab_size"])
    assert sorted(row for id_, row in enumerate(rows) if id_ not in text.forbidden) == list(range(size))
    assert rows[BOS if text.starts_with_bos else EOS] == config["decoder_start_token_id"]
    assert len({*target.symbols}) == len(rows) - 4
    assert Codec.from_state(target.to_state()) == target
    (ids,) = target.encode(["Der  Nachbar (42) kauft 漢字."])
    assert target.decode([BOS, *target.prefix_ids, *ids, EOS]) == "Der Nachbar (42) kauft ⁇."


@pytest.mark.parametrize(
    ("family", "source", "target", "prefixes"),
    [
        ("nllb", "en", "zh", ("eng_Latn", "zho_Hans")),
        ("nllb", "ko", "nb", ("kor_Hang", "nob_Latn")),
        ("nllb", "ar", "zh-TW", ("arb_Arab", "zho_Hant")),
        ("nllb", "fra_Latn", "German", ("fra_Latn", "deu_Latn")),
        ("m2m_100", "pt_BR", "deu", ("__pt__", "__de__")),
        ("marian-tags", None, "fr", (">>fra<<", "")),
        ("marian-tags", "en", "zh_TW", (">>cmn_Hant<<", "")),
        ("marian", None, None, ("", "")),
    ],
)
def test_a_language_may_have_any_of_its_codes(saved, family, source, target, prefixes):
    codecs = text_of(saved, family, source, target).codecs
    assert tuple(" ".join(codec.prefix) for codec in codecs) == prefixes
    assert [codec.language for codec in codecs] == [source or "en", (target or "de").replace("-", "_")]


@pytest.mark.parametrize(
    ("family", "source", "target", "words"),
    [
        ("nllb", "en", "no", "nno_Latn or nob_Latn"),
        ("nllb", "en", "xx", "into xx; give -t one of arb_Arab, deu_Latn"),
        ("nllb", "en", "eng", "both languages are eng_Latn"),
        ("m2m_100", None, "de", "give -s one of af, am"),
        ("marian", "de", "en", "from de; give -s one of en"),
        ("marian-tags", "en", None, "give -t one of deu, fra"),
        ("t5", "en", "ro", "into ro; give -t one of de, fr"),
    ],
)
def test_a_wrong_or_ambiguous_language_is_refused_with_the_choices(saved, family, source, target, words):
    with pytest.raises(UserError, match=words):
        text_of(saved, family, source, target)


def test_a_t5_takes_a_prefix_of_the_users(saved):
    text = text_of(saved, "t5", "de", "en", "translate German to English: ")
    assert text.codecs[0].decode(text.codecs[0].prefix_ids) == "translate German to English:"
    assert text.prompts.pairs(("de", "en"), None, None, "") == [("de", "en"), ("en", "de"), ("en", "fr")]
    assert text_of(saved, "t5", prefix="", task_specific_params=None).codecs[0].prefix == ()
    with pytest.raises(UserError, match="names no translation task"):
        text_of(saved, "t5", task_specific_params=None)
    with pytest.raises(UserError, match="cannot spell"):
        text_of(saved, "t5", prefix="翻訳")
    with pytest.raises(UserError, match="--prefix is for a T5"):
        text_of(saved, "nllb", prefix="x")


def test_generation_settings(saved, warned):
    assert text_of(saved, PUBLISHED[0]).generation == {"beam": 4, "least_limit": 298}
    assert text_of(saved, "nllb", num_beams=1, max_length=200).generation == {"least_limit": 197}
    stated = {
        "num_beams": 6,
        "length_penalty": 0.6,
        "min_length": 5,
        "max_new_tokens": 40,
        "no_repeat_ngram_size": 3,
    }
    ours = {"beam": 6, "lenpen": 0.6, "min_len": 4, "least_limit": 39, "no_repeat_ngram_size": 3}
    assert text_of(saved, "marian", **stated).generation == ours
    assert not warned()
    text_of(saved, "marian", repetition_penalty=1.2)
    assert warned("repetition_penalty")


def test_forbidden_and_forced_tokens(saved):
    banned = [[saved("marian")[2]["pad_token_id"]], [7]]
    plain = text_of(saved, "marian", bad_words_ids=banned)
    assert {BOS, plain.rows[1].index(7)} <= {*plain.forbidden}
    assert PAD not in plain.forbidden
    assert PAD in text_of(saved, "marian", bad_words_ids=banned, renormalize_logits=True).forbidden
    french = saved("nllb")[1].convert_tokens_to_ids("fra_Latn")
    assert text_of(saved, "nllb", "en", None, forced_bos_token_id=french).codecs[1].prefix == ("fra_Latn",)
    with pytest.raises(UserError, match="forces a first token"):
        text_of(saved, "marian", forced_bos_token_id=7)


@pytest.mark.parametrize(
    ("family", "file", "change", "words"),
    [
        ("marian", "source.spm", None, "source.spm is not a file"),
        ("marian", "vocab.json", None, "vocab.json is missing"),
        ("marian", "vocab.json", {"▁new": 10_000}, "does not fit"),
        ("marian", "vocab.json", {"▁new": "1"}, "damaged"),
        ("t5", "tokenizer.json", {"model": {}}, "damaged"),
        ("t5", "tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase normaliser"),
        (
            "t5",
            "tokenizer.json",
            {"added_tokens": [{"id": 150, "content": "{", "special": False}]},
            "added words",
        ),
        ("nllb", "tokenizer_config.json", {"legacy_behaviour": True}, "legacy_behaviour"),
    ],
)
def test_a_tokeniser_that_cannot_be_matched_is_refused(saved, tmp_path, family, file, change, words):
    folder, _, config = saved(family)
    path = shutil.copytree(folder, tmp_path / "copy") / file
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(UserError, match=words):
        read_text(path.parent, config, "en", "de", family)
