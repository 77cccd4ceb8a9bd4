"""Exported models on ONNX Runtime, without torch."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.onnx_engine.folder import PROJECTION, SEARCHES, SHORTLIST, Folder, read_folder
from fairseq_ext.decoding.onnx_engine.search import keep_rows, search_in_graph, suits_loop
from fairseq_ext.decoding.search import Allowed, Decoder, Hypothesis, Rules, SearchConfig, group_size
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.allocator import reuse_freed_memory
from fairseq_ext.utils.defaults import EOS, UNK
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.processes import usable_threads

# On a CPU that operator takes many times as long as the two that it replaces.
_SLOWER = ["SkipLayerNormFusion"]
_BEST = ["totals", "parents", "tokens"]


def _session(path: Path) -> Any:
    import onnxruntime  # It is an extra, and a wrong folder should be reported without it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_threads(), 3
    options.enable_mem_pattern = False  # Every step has other shapes.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The graphs take turns.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER)


def _normalized(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class _Model:
    """One folder's graphs. They are all read at once, so a later export to the folder cannot mix two models."""

    def __init__(self, folder: Folder) -> None:
        paths = [folder.path / name for name in folder.files]
        self.graphs = {path.stem: _session(path) for path in paths if path.suffix == ".onnx"}
        self.inputs = {
            name: {each.name for each in graph.get_inputs()} for name, graph in self.graphs.items()
        }
        self.encoded = [each.name for each in self.graphs["encoder"].get_outputs()]
        self.first_pasts = folder.facts.pasts
        self.pasts = [f"past_{index}" for index in range(len(self.first_pasts))]
        self.gives_attention = len(self.graphs["decoder"].get_outputs()) > 1 + len(self.pasts)
        self.columns = FIRST_ID + len(folder.codecs[1].symbols)
        self.projection: list[np.ndarray] = []  # for a shortlist: the weight [V, d], with any scales [V]
        if PROJECTION in folder.files:
            self.projection += np.load(folder.path / PROJECTION).values()

    def encode(self, source: np.ndarray, graph: str) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """Return the encoder's outputs that `graph` reads, and the decoder's initial state."""
        names = {
            name: output
            for index, output in enumerate(self.encoded)
            if (name := f"encoded_{index}") in self.inputs[graph]
        }
        encoded = self.graphs["encoder"].run(list(names.values()), {"source": source})
        pasts = [np.zeros((len(source), *shape), np.float32) for shape in self.first_pasts]
        return dict(zip(names, encoded, strict=True)), pasts

    def search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        allowed = config.allowed
        graph = SEARCHES["shortlist" if allowed else "output"]
        columns = len(allowed.tokens) if allowed else self.columns
        if graph not in self.graphs or not suits_loop(config, len(source), columns):
            return None
        (by_sentence, pasts), shared = self.encode(source, graph), {}
        if allowed:
            by_sentence["mask"] = allowed.mask.copy()
            shared = dict(
                zip(("all_weight", "all_scales"), self.projection, strict=False), columns=allowed.tokens
            )
        return search_in_graph(self.graphs[graph], pasts, by_sentence, shared, columns, config)


class _Steps:
    """One model's state for one batch."""

    def __init__(self, model: _Model, source: np.ndarray, allowed: Allowed | None) -> None:
        self.model, self.allowed = model, allowed
        encoded, pasts = model.encode(source, "decoder")
        self.state = encoded | dict(zip(model.pasts, pasts, strict=True))
        self.mask = allowed.mask if allowed else None
        parts = [np.ascontiguousarray(each[allowed.tokens].T) for each in model.projection] if allowed else []
        self.given = dict(zip(("weight", "scales"), parts, strict=False))
        self.decoder, self.output = model.graphs["decoder"], model.graphs["shortlist" if parts else "output"]

    def __call__(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        read = {name: inputs[name] for name in inputs.keys() & self.model.inputs["decoder"]}
        features, *outputs = self.decoder.run(None, self.state | read)
        self.state.update(zip(self.model.pasts, outputs, strict=False))
        self.attention = outputs[-1]  # [B, heads, W, S], if the model `gives_attention`
        if self.given:
            return self.output.run(None, {"features": features, "mask": self.mask, **self.given})[0]
        (log_probs,) = self.output.run(None, {"features": features})
        return _normalized(log_probs[..., self.allowed.tokens] + self.mask) if self.allowed else log_probs

    def select(self, order: np.ndarray) -> None:
        keep_rows(self.state, order)
        self.mask = None if self.mask is None else self.mask[order]


class OnnxDecoder:
    log_probs: np.ndarray  # [B, W, V]

    def __init__(self, models: Sequence[_Model], source: np.ndarray, config: SearchConfig) -> None:
        self.steps = [_Steps(model, source, config.allowed) for model in models]
        self.temperature, self.candidates = config.temperature, models[0].graphs["candidates"]
        self.parents, self.position = np.zeros((len(source), 1), np.int64), 0

    def advance(self, tokens: np.ndarray) -> None:
        inputs = {"tokens": tokens, "parents": self.parents, "position": np.array([self.position])}
        each = [steps(inputs) for steps in self.steps]
        if self.temperature != 1:
            each = [_normalized(log_probs / self.temperature) for log_probs in each]
        self.log_probs = each[0] if len(each) == 1 else np.logaddexp.reduce(each) - math.log(len(each))
        self.position += 1

    def step(self, rules: Rules) -> None:
        self.advance(rules.paths[:, :, -1])
        rules.apply(self.log_probs)

    def best(self, sums: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        log_probs = self.log_probs
        if (lacking := count - log_probs.shape[2]) > 0:  # a wide beam over a tiny vocabulary
            log_probs = np.pad(log_probs, [(0, 0), (0, 0), (0, lacking)], constant_values=-np.inf)
        batch, width, vocabulary = log_probs.shape
        grouped = log_probs.reshape(batch, width, -1, size := group_size(vocabulary, count))
        inputs = {"grouped": grouped, "flat": grouped.reshape(batch, -1, size), "sums": sums}
        totals, parents, tokens = self.candidates.run(_BEST, inputs | {"count": np.array([count])})
        if lacking > 0:
            tokens[tokens >= self.log_probs.shape[2]] = UNK
        return totals, parents, tokens

    def top(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        count = min(count, self.log_probs.shape[2])
        tokens = self.log_probs.argpartition(-count)[..., -count:]
        tokens = np.take_along_axis(tokens, (-self.at(tokens)).argsort(), 2)
        return self.at(tokens), tokens

    def at(self, tokens: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.log_probs, tokens, 2)

    def draw(self, uniform: np.ndarray) -> np.ndarray:
        mass = np.exp(self.log_probs - self.log_probs.max(2, keepdims=True)).cumsum(2)
        return (mass < uniform * mass[..., -1:]).sum(2, keepdims=True)

    def regroup(self, sentences: np.ndarray | None, parents: np.ndarray) -> None:
        self.parents = parents
        if sentences is not None:
            for steps in self.steps:
                steps.select(sentences)


class OnnxEngine:
    def __init__(self, folders: Sequence[Folder]) -> None:
        reuse_freed_memory()
        self.models = list(map(_Model, folders))
        source, target = np.min([folder.facts.max_positions for folder in folders], axis=0).tolist()
        self.max_positions = source, target
        self.length_ratio = max(folder.facts.length_ratio for folder in folders)
        listed = all(SHORTLIST in folder.files for folder in folders)
        self.shortlist = Shortlist(**np.load(folders[0].path / SHORTLIST)) if listed else None

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Decoder:
        return OnnxDecoder(self.models, source, config)

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return self.models[0].search(source, config) if len(self.models) == 1 else None

    def _forced(self, source: np.ndarray, target: np.ndarray) -> Iterator[tuple[OnnxDecoder, np.ndarray]]:
        """Yield the decoder as it predicts each column [B, 1] of `target`, and that column."""
        decoder = OnnxDecoder(self.models, source, SearchConfig(1, target.shape[1]))
        previous = np.full((len(source), 1), EOS)
        for tokens in target.T[..., None]:
            decoder.advance(previous)
            yield decoder, (previous := tokens)

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return np.hstack(
            [decoder.at(tokens[..., None])[:, 0] for decoder, tokens in self._forced(source, target)]
        )

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        if not all(model.gives_attention for model in self.models):
            raise UserError(
                "this ONNX folder gives no alignments, as an older release wrote it; export it again"
            )
        found = [
            [steps.attention.reshape(len(source), -1, source.shape[1]).mean(1) for steps in decoder.steps]
            for decoder, _ in self._forced(source, target)
        ]  # [T, models, B, S]
        return np.mean(found, axis=1).swapaxes(0, 1)


def open_folders(paths: Sequence[Path], data: object, device: str | None, precision: str) -> LineTranslator:
    first, *_ = folders = list(map(read_folder, paths))
    if data is not None or device not in (None, "cpu"):
        raise UserError(
            "an ONNX folder has its own vocabulary and runs on the CPU; drop --data and the device"
        )
    for folder in folders:
        if precision not in ("float32", folder.facts.precision):
            other = ", or export with --int8" if precision == "int8" else ""
            raise UserError(f"{folder.path} was exported in {folder.facts.precision}; drop the flag{other}")
        if folder.codecs != first.codecs:
            raise UserError(
                f"{first.path} and {folder.path} have different vocabularies; export models of one folder"
            )
    source, target = first.codecs
    return LineTranslator(
        source, target, OnnxEngine(folders), first.facts.splits_sentences, first.facts.generation
    )
