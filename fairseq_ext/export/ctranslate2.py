"""A translation model as a CTranslate2 folder, wherever the two compute the same function."""

import importlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_ext.decoding.onnx_engine.folder import write_subwords
from fairseq_ext.decoding.prefixes import Prefixed
from fairseq_ext.decoding.search import padded
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.nn import SUBLAYERS
from fairseq_ext.nn.connections import DeepNorm, Residual
from fairseq_ext.nn.connections.deepened import Deepened
from fairseq_ext.nn.patterns import format_layers
from fairseq_ext.nn.positions import Relative
from fairseq_ext.nn.sublayers.feed_forward import GatedFeedForward
from fairseq_ext.nn.sublayers.supernet import OPEN
from fairseq_ext.nn.vocabulary.embedding import FIRST_POSITION
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import EOS, FIRST_ID, PAD, SPECIALS
from fairseq_ext.utils.defaults import BOS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_folder, write_json, write_text
from fairseq_ext.utils.processes import usable_threads

logger = logging.getLogger(__name__)
_KEYWORDS = {
    "beam": "beam_size",
    "lenpen": "length_penalty",
    "min_len": "min_decoding_length",
    "least_limit": "max_decoding_length",
}
TOLERANCE = 1e-3  # on a token's log-probability, in float32
_LAYERS = {"encoder": "sf", "decoder": "sxf"}
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_accurate": "GELUTanh",
    "swish": "SWISH",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}
# letter: its place in a CTranslate2 layer, and its projections from input to output
_SUBLAYERS = {
    "s": ("self_attention", ("qkv", "out")),
    "x": ("attention", ("q", "kv", "out")),
    "f": ("ffn", ("fc1", "fc2")),
}
_QK_BOOST = 128.0
_PROBE_LENGTHS = ((23, 2, 11, 16), (7, 19, 2, 16))  # of sources and of targets; both need padding


def require_ctranslate2() -> Any:
    try:
        return importlib.import_module("ctranslate2")
    except ModuleNotFoundError as error:
        if error.name != "ctranslate2":
            raise
        raise UserError("ctranslate2 is not installed; run `pip install ctranslate2`") from None


def _obstacles(half: Any, side: str) -> Iterator[str]:
    config, layer = half.stack.config, _LAYERS[side]
    letters = "".join(config.layers)
    if isinstance(half.stack.connection, Deepened):
        yield "the mix that `deepen` added" if config.added.mix else "pre-norm layers on top of other ones"
    elif type(half.stack.connection) not in (Residual, DeepNorm):
        yield f"the {config.connection} connection"
    if OPEN in letters:
        yield "a supernet's open positions"
    elif foreign := sorted(set(letters) - set(layer)):
        yield from (SUBLAYERS[letter].name for letter in foreign)
    elif letters != layer * (len(letters) // len(layer)):
        yield f"the {side}'s sublayer order {format_layers(config.layers):.60} (it only repeats {layer})"
    if config.positions == "relative" and half.embed.adds_positions:
        yield "relative positions on top of absolute ones"
    elif config.positions not in ("sinusoidal", "learned", "relative", "rotary", "bucketed"):
        yield f"{config.positions} positions"
    if config.qk_norm and "x" in letters and config.attention_heads > 1:
        yield "QK-norm in cross-attention of several heads"  # CTranslate2 normalises across heads.
    if config.short_conv:
        yield "the short convolution"
    if config.value_residual:
        yield "the value residual"
    if config.ode != "none":
        yield "Runge-Kutta steps"
    if config.norm_type not in ("ln", "rms"):
        yield f"the {config.norm_type} norm"
    if "x" in letters and config.light_cross_attention:
        yield "light cross-attention"
    if config.activation_fn not in _ACTIVATIONS:
        yield f"the {config.activation_fn} activation"
    if half.embed.unit is not None:
        yield "the DExTra embedding"
    if not isinstance(half.embed.table, nn.Embedding):
        yield "adaptive input"
    if getattr(half, "adaptive_softmax", None) is not None:
        yield "the adaptive softmax"


def check_exportable(model: nn.Module) -> None:
    """Refuse a model whose graph CTranslate2 cannot express, naming every part in the way."""
    if not all(hasattr(model, side) for side in _LAYERS):
        raise UserError("this is a language model, and only translation models export; use it with fairseq")
    found = dict.fromkeys(part for side in _LAYERS for part in _obstacles(getattr(model, side), side))
    if found:
        raise UserError(f"CTranslate2 has no equivalent of {', '.join(found)}; use --format onnx")


class _Copier:
    """Fills CTranslate2's specs from our modules, and remembers which parameters it has carried over."""

    def __init__(self) -> None:
        self.specs = require_ctranslate2().specs
        self.carried: set[int] = set()

    def array(self, tensor: Tensor, factor: float = 1.0) -> np.ndarray:
        """Copy a tensor, since CTranslate2 quantises in place."""
        self.carried.add(id(tensor))
        return (tensor.detach() * factor).numpy()

    def norm(self, spec: Any, norm: Any, factor: float = 1.0) -> None:
        spec.gamma = self.array(norm.weight, factor)
        if isinstance(norm, nn.LayerNorm):
            spec.beta = self.array(norm.bias, factor)

    def linear(self, spec: Any, linear: Any, before: float = 1.0, after: float = 1.0) -> None:
        """Copy a projection, with factors on its input and on its output."""
        spec.weight = self.array(linear.weight, before * after)
        if linear.bias is not None:
            spec.bias = self.array(linear.bias, after)

    def attention(self, spec: Any, branch: Any) -> None:
        """Copy the scale, relative positions and QK-norm.

        CTranslate2's QK-norm is an RMS norm: sqrt(c) times a unit vector. Boosting its input hides its epsilon.
        """
        spec.queries_scale = branch.kernel.scale
        if isinstance(positions := getattr(branch, "positions", None), Relative):
            spec.relative_position_keys = self.array(positions.table)
            spec.relative_position_values = np.zeros_like(spec.relative_position_keys)
        if branch.qk_norm is not None:
            width = branch.inner_dim // branch.heads
            spec.q_norm.gamma = self.array(branch.qk_norm.gain, width**-0.5).repeat(width)
            spec.k_norm.gamma = np.ones(width, np.float32)
            for linear in spec.linear[:-1]:  # Queries and keys come first.
                rows = (2 if len(spec.linear) == 2 else 1) * branch.inner_dim
                linear.weight[:rows] *= _QK_BOOST
                if linear.has_bias():
                    linear.bias[:rows] *= _QK_BOOST

    def sublayer(self, layer_spec: Any, sublayer: Any, output_factor: float) -> None:
        place, names = _SUBLAYERS[sublayer.letter]
        spec = getattr(layer_spec, place)
        self.norm(spec.layer_norm, sublayer.norm, output_factor)
        targets = (spec.linear_0, spec.linear_1) if sublayer.letter == "f" else spec.linear
        for target, name in zip(targets, names, strict=True):
            after = sublayer.branch_scale if name == names[-1] else 1.0
            before = 1 / sublayer.residual_scale if name == names[0] else 1.0
            self.linear(target, getattr(sublayer.branch, name), before, after)
        if sublayer.letter != "f":
            self.attention(spec, sublayer.branch)
        elif isinstance(sublayer.branch, GatedFeedForward):  # CTranslate2 keeps the halves of fc1 apart.
            gate, value = spec.linear_0, spec.linear_0_noact
            gate.weight, value.weight = np.split(gate.weight, 2)
            if gate.has_bias():
                gate.bias, value.bias = np.split(gate.bias, 2)

    def embedding(self, spec: Any, embed: Any, factor: float) -> None:
        if embed.config.layernorm_embedding:
            self.norm(spec.layernorm_embedding, embed.norm, factor)
            factor = 1.0
        table = spec.embeddings[0] if isinstance(spec.embeddings, list) else spec.embeddings
        table.weight = self.array(embed.table.weight)
        root = embed.table.embedding_dim**0.5 if embed.config.scale_embedding else 1.0
        spec.scale_embeddings = root * factor
        positions = embed.sinusoids if embed.positions is None else embed.positions.weight
        factor = factor if embed.adds_positions else 0.0
        if hasattr(spec, "position_encodings"):
            spec.position_encodings.encodings = self.array(positions, factor)[FIRST_POSITION:]

    def side(self, spec_class: Any, half: Any) -> Any:
        """Return the spec of the encoder or the decoder.

        DeepNorm's LN(a x + G(x)) is LN(z + G(z / a)) with z = a x. So a sublayer's input is multiplied by a, and
        its first projection is divided by a. Dividing G by a instead would change what the norm's epsilon does.
        """
        stack, config = half.stack, half.stack.config
        sublayers = [sublayer for layer in stack.layers for sublayer in layer]
        size = len(_LAYERS[config.side])
        spec = spec_class(
            len(sublayers) // size,
            config.attention_heads,
            pre_norm=config.normalize_before,
            no_final_norm=not config.final_norm,
            activation=self.specs.Activation[_ACTIVATIONS[config.activation_fn]],
            layernorm_embedding=half.embed.config.layernorm_embedding,
            rms_norm=config.norm_type == "rms",
            relative_position=config.positions == "relative",
            relative_attention_bias=config.positions == "bucketed",
            rotary_dim=sublayers[0].branch.kernel.head_dim if config.positions == "rotary" else None,
            head_dim=config.head_dim,
            ffn_glu=config.gated_ffn,
            qk_norm=config.qk_norm,
        )
        factors = [sublayer.residual_scale for sublayer in sublayers] + [1.0]
        self.embedding(spec, half.embed, factors[0])
        for index, sublayer in enumerate(sublayers):
            self.sublayer(spec.layer[index // size], sublayer, factors[index + 1])
        for layer in spec.layer if stack.position_bias is not None else ():
            layer.self_attention.relative_attention_bias = self.array(stack.position_bias.table)
            layer.self_attention.relative_attention_max_distance = np.int32(config.position_reach)
        if not isinstance(stack.norm, nn.Identity):
            self.norm(spec.layer_norm, stack.norm)
        return spec


def _save(
    model: Any, vocabularies: Sequence[list[str]], tags: Sequence[str], folder: Path, quantization: str | None
) -> None:
    copier = _Copier()
    spec = copier.specs.TransformerSpec(
        copier.side(copier.specs.TransformerEncoderSpec, model.encoder),
        copier.side(copier.specs.TransformerDecoderSpec, model.decoder),
    )
    copier.linear(spec.decoder.projection, model.decoder.output_projection)
    if (scale := model.decoder.embed.config.output_scale) != 1:
        spec.decoder.scale_outputs = scale
    if left := [name for name, parameter in model.named_parameters() if id(parameter) not in copier.carried]:
        raise UserError(f"CTranslate2 has no place for the weights {left[0]}; use --format onnx")
    spec.register_source_vocabulary(vocabularies[0])
    spec.register_target_vocabulary(vocabularies[1])
    spec.config.add_source_eos = True
    if len(tags) == 1:  # CTranslate2 can start each source with one symbol.
        (spec.config.bos_token,), spec.config.add_source_bos = tags, True
    spec.config.decoder_start_token = SPECIALS[BOS if model.decoder.embed.starts_from_bos else EOS]
    spec.config.layer_norm_epsilon = model.encoder.stack.layers[0][0].norm.eps
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))


def _largest_gap(
    model: Any, vocabularies: Sequence[list[str]], tags: Sequence[str], folder: Path, compute_type: str
) -> float:
    """Return the largest difference in a token's log-probability, on one padded batch of random sentences."""
    engine = Prefixed(TorchEngine([model], torch.device("cpu")), list(map(vocabularies[0].index, tags)), [])
    chance, ids, words = np.random.default_rng(0), [], []
    for side, symbols in enumerate(vocabularies):
        lengths = np.minimum(_PROBE_LENGTHS[side], engine.max_positions[side] - 1)
        rows = [chance.integers(FIRST_ID, len(symbols), length) for length in lengths]
        ids.append(padded([(*row, EOS) for row in rows], left=side == 0))
        words.append([[symbols[id_] for id_ in row] for row in rows])
    if len(tags) > 1:
        words[0] = [[*tags, *row] for row in words[0]]
    translator = require_ctranslate2().Translator(
        str(folder), compute_type=compute_type, intra_threads=usable_threads()
    )
    theirs = np.concatenate([each.log_probs for each in translator.score_batch(*words)])
    return float(np.abs(engine.score(*ids)[ids[1] != PAD] - theirs).max())


def _vocabulary(symbols: Sequence[str], half: Any) -> list[str]:
    vocabulary, size = [*SPECIALS, *symbols], half.embed.table.num_embeddings
    if len(vocabulary) != size:
        raise UserError(
            f"the model has a vocabulary of {size} entries and the data of {len(vocabulary)}; "
            "use the data folder that it was trained on"
        )
    if len(set(vocabulary)) != size:
        raise UserError("the dictionary lists a symbol twice, which CTranslate2 cannot; rename one of them")
    return vocabulary


def write_ctranslate2(
    model: Any,
    source_symbols: Sequence[str],
    target_symbols: Sequence[str],
    folder: Path,
    quantization: str | None = None,
    tags: Sequence[str] = (),
) -> float:
    """Write `folder`, and return the largest difference in log-probability that it showed against `model`.

    `model` is in float32 on the CPU, and is put in evaluation mode. The symbols leave out the four special
    ones. Agreement is always required of the float32 conversion, so that rounding cannot hide a fault.
    `tags` is the prefix of the source. The folder adds it by itself if it is one symbol.
    """
    check_exportable(model)
    vocabularies = _vocabulary(source_symbols, model.encoder), _vocabulary(target_symbols, model.decoder)
    model.eval()
    with whole_folder(Path(folder)) as draft, tempfile.TemporaryDirectory(dir=draft) as scratch:
        exact = Path(scratch) if quantization else draft
        _save(model, vocabularies, tags, exact, None)
        gap = _largest_gap(model, vocabularies, tags, exact, "float32")
        if not gap <= TOLERANCE:  # NaN fails too.
            raise UserError(
                f"CTranslate2's log-probabilities differ from the model's by {gap:.2g}, over the limit of "
                f"{TOLERANCE}; check that training did not diverge, or decode with `fairseq-ext translate`"
            )
        if quantization:
            _save(model, vocabularies, tags, draft, quantization)
            gap = _largest_gap(
                model, vocabularies, tags, draft, "int8" if "int8" in quantization else "float32"
            )
            if not np.isfinite(gap):
                raise UserError(f"the weights overflow in {quantization}; choose another --quantization")
    return gap


def write_text_processing(
    source: Codec, target: Codec, folder: Path, generation: dict[str, Any] | None = None
) -> None:
    """Write the subword models, and in `text.json` the steps that raw text takes before them.

    An imported model's `generation` settings go there too, as keywords of CTranslate2's `translate_batch`.
    """
    steps: dict[str, dict[str, Any]] = {}
    for side, codec in ("source", source), ("target", target):
        steps[side] = {
            "language": codec.language,
            "tokenizer": codec.tokenizer,
            "lowercase": codec.lowercase,
            "subwords": codec.subwords,
            "model": write_subwords(folder, side, codec),
            **({"whole": codec.whole} if codec.whole else {}),
        }
    if len(source.prefix) > 1:
        steps["source"]["prefix"] = source.prefix
        logger.info("start each source with %s", list(source.prefix))
    if target.prefix:
        steps["target"]["prefix"] = target.prefix
        logger.info("translate with target_prefix=[%s], and drop it from the output", list(target.prefix))
    if generation:
        steps["translate_batch"] = {_KEYWORDS.get(name, name): value for name, value in generation.items()}
    write_json(folder / "text.json", steps)


def write_vmap(shortlist: Shortlist, source: Sequence[str], target: Sequence[str], folder: Path) -> None:
    """Write the shortlist for CTranslate2's `use_vmap`, which pools the words of a batch."""
    words = np.array([*SPECIALS, *target], object)
    rows = [
        ("", np.flatnonzero(shortlist.always)),
        *zip(source, shortlist.translations[FIRST_ID:], strict=True),
    ]
    lines = (
        f"{key}\t{' '.join(words[ids[ids >= FIRST_ID]])}\n" for key, ids in rows if ids.max() >= FIRST_ID
    )
    write_text(folder / "vmap.txt", "".join(lines))
