"""An imported Hugging Face model computes what transformers computes, and one that would not is refused."""

import json
import shutil

import pytest
import torch

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.nn import Cache
from fairseq_ext.utils.defaults import POSITIONS
from fairseq_ext.workflows.import_checkpoint import import_pretrained
from tests.helpers import EOS, PAD, sentences
from tests.pretrained.saved_models import GATED, PUBLISHED, save_model
from tests.pretrained.saved_tokenizers import FAMILIES

hub = pytest.importorskip("huggingface_hub")
EN_DE = "-s", "en", "-t", "de"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def marian(transformers, tmp_path_factory):
    """A model of transformers and its folder. Do not write to either."""
    folder = tmp_path_factory.mktemp("marian")
    return save_model("marian", folder), folder


@torch.no_grad()
def largest_gap(name, theirs, source=None, previous=None):
    """Compare the logits of a padded batch, in the full pass and step by step."""
    from fairseq_ext.checkpoints.importers.hub import Repository
    from fairseq_ext.checkpoints.importers.text import FILES, read_text

    repository, model = Repository(str(name)), restore_model(import_pretrained(str(name), "en", "de"))
    text = read_text(repository.fetch(FILES), repository.config, "en", "de", name)
    rows = [torch.tensor(each) for each in text.rows]
    if source is None:  # These reach the widest buckets of distances.
        source = sentences([150, 9, 1], left=True, vocabulary=len(rows[0]) - 8)
        previous = sentences([7, 140, 2], left=False, seed=1, vocabulary=len(rows[1]) - 8)
    flushed = torch.stack([row.roll(int((row != PAD).sum())) for row in source])  # padded on the right
    started = rows[1][previous].masked_fill(previous == EOS, theirs.config.decoder_start_token_id)
    expected = theirs(rows[0][flushed], attention_mask=flushed != PAD, decoder_input_ids=started).logits

    memory, cache, steps = model.encoder.encode(source), Cache(), []
    for tokens in previous.split(1, dim=1):
        cache.advance(tokens, torch.float32)
        steps.append(model.decoder.logits(model.decoder.decode(tokens, memory, cache)))
    ours = torch.stack([model(source, previous), torch.cat(steps, dim=1)])[:, previous != PAD]
    kept = [id_ for id_ in range(len(rows[1])) if id_ not in text.forbidden]
    assert sorted(rows[1][kept].tolist()) == list(range(expected.size(2)))
    assert (ours.softmax(-1)[..., text.forbidden] < 1e-30).all()
    return (ours[..., kept] - expected[previous != PAD][:, rows[1][kept]]).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("t5", GATED),
        ("t5", {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 50}),
        ("marian", {"activation_function": "relu", "scale_embedding": False}),
    ],
    ids=str,
)
def test_small_models_have_the_logits_of_transformers(family, changes, transformers, tmp_path):
    assert largest_gap(tmp_path, save_model(family, tmp_path, **changes)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_have_the_logits_of_transformers(name, transformers):
    if hub.constants.HF_HUB_OFFLINE and not hub.try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"HF_HUB_OFFLINE is set, and {name} is not in the cache")
    checkpoint = import_pretrained(name, "en", "de")
    assert checkpoint.attribution == f"Derived from {name}, whose licence is apache-2.0"
    english, german = checkpoint.codecs
    pairs = {
        "The committee will not meet again before the elections in May.": "Der Ausschuss tagt erst im Mai wieder.",
        "Thank you.": "Vielen Dank.",
    }
    pad = torch.nn.utils.rnn.pad_sequence
    sources = [torch.tensor([*english.prefix_ids, *ids, EOS]) for ids in english.encode(list(pairs))]
    targets = [torch.tensor([EOS, *ids]) for ids in german.encode(list(pairs.values()))]
    batch = pad(sources, True, PAD, padding_side="left"), pad(targets, True, PAD)
    assert largest_gap(name, transformers.AutoModelForSeq2SeqLM.from_pretrained(name), *batch) < 1e-4


def without_weights(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shards", "pickle", "old pickle", "pickled shards", "float16"])
def test_every_form_of_the_weights_is_read(form, marian, transformers, tmp_path):
    model, folder = marian[0], without_weights(marian[1], tmp_path / "copy")
    weights = model.state_dict()  # It has the sinusoids and each name of a tied table, as OPUS-MT's files do.
    if form == "shards":
        model.save_pretrained(folder, max_shard_size="50KB")
        assert len(list(folder.glob("*.safetensors"))) > 1
    elif form == "pickled shards":
        shards = {name: f"part-{index % 2}.bin" for index, name in enumerate(weights)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
        for shard in set(shards.values()):
            torch.save({name: weights[name] for name in shards if shards[name] == shard}, folder / shard)
    elif form == "float16":  # This rounds the sinusoids too, and transformers uses them as they are stored.
        torch.save({name: tensor.half() for name, tensor in weights.items()}, folder / "pytorch_model.bin")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    else:
        torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle")
    assert largest_gap(folder, model) < 1e-4
    flags = import_pretrained(str(folder)).model_flags
    assert flags["share_all_embeddings"]
    assert flags["encoder_learned_pos"] == (form == "float16")
    assert flags["max_source_positions"] == (POSITIONS if form == "float16" else 512)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.slow
def test_bad_weights_are_refused_and_never_run(marian, cli, tmp_path):
    weights, folder = marian[0].state_dict(), without_weights(marian[1], tmp_path / "copy")

    def refused(*words):
        return cli("import", folder, "--output", tmp_path / "out.pt").refused(*words)

    assert refused("neither model.safetensors nor pytorch_model.bin")
    for saved, words in [
        ({"a": Payload(tmp_path / "ran")}, "could run code"),
        ({"state": weights}, "more than weights"),
        (weights | {"model.encoder.adapter.weight": torch.ones(1)}, "encoder.adapter.weight"),
        ({name: each for name, each in weights.items() if "1.self_attn.k_proj" not in name}, "qkv.weight"),
        ({name: each[:20] for name, each in weights.items()}, "more symbols than its weights"),
    ]:
        torch.save(saved, folder / "pytorch_model.bin")
        assert refused(words)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert refused("git lfs pull")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("\ufeff---\r\nlicense: cc-by-nc-4.0\r\n---\r\n", "cc-by-nc-4.0"),
        ("---\nlicense: other\nlicense_name: research-only\n---\n", "research-only"),
        ("---\nlicense:\n- mit\n- apache-2.0\n---\n", "mit, apache-2.0"),
        ("# No head\n", "not stated"),
    ],
)
def test_the_licence_is_shown_and_kept(card, licence, marian, cli, tmp_path):
    folder = shutil.copytree(marian[1], tmp_path / "opus")
    (folder / "README.md").write_bytes(card.encode())
    assert f"opus, whose licence is {licence}\n" in cli("import", folder, "--output", tmp_path / "out.pt").out
    assert store.load(tmp_path / "out.pt").record.origin == {"name": "opus", "licence": licence}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mbart"}, "model type mbart"),
        ({"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantised"),
        ({"feed_forward_proj": "gated-mish"}, "the mish activation"),
        ({"d_kv": None}, "lacks d_kv"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(
    changes, words, cli, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"} | PUBLISHED["t5"] | changes))
    asked = []
    monkeypatch.setattr(
        hub, "snapshot_download", lambda _, **how: asked.extend(how["allow_patterns"]) or tmp_path
    )
    assert cli("import", "someone/model", *EN_DE, "--output", tmp_path / "out.pt").refused(words)
    assert asked == ["config.json"]


def test_what_is_no_model_is_refused(cli, tmp_path, monkeypatch):
    def refused(name, *flags, words):
        return cli("import", name, *flags, "--output", tmp_path / "out.pt").refused(words)

    assert refused(tmp_path, words="has no config.json")
    assert refused(tmp_path / "absent", words="neither a folder nor a name")
    assert refused(tmp_path, "--data", tmp_path, words="drop --data")
    assert refused(tmp_path / "last.pt", words="there is no file")
    (tmp_path / "last.pt").touch()
    assert refused(tmp_path / "last.pt", words="with --data")
    assert refused(tmp_path / "last.pt", "--data", tmp_path, *EN_DE, words="drop -s")
    (tmp_path / "config.json").write_text("{")
    assert refused(tmp_path, words="not a JSON object")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert refused("someone/model", words="did not send it")
