"""A model's graphs on ONNX Runtime, without torch."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.onnx_engine.folder import (
    FORMAT,
    PROJECTION,
    SEARCHES,
    SHORTLIST,
    Folder,
    read_folder,
)
from fairseq_ext.decoding.onnx_engine.search import Loop, search_in_graph, suits_loop
from fairseq_ext.decoding.onnx_engine.state import State
from fairseq_ext.decoding.search import Allowed, Decoder, Hypothesis, Pace, Rules, SearchConfig, group_size
from fairseq_ext.decoding.search.hypotheses import survivors
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.allocator import reuse_freed_memory
from fairseq_ext.utils.defaults import EOS, PAD, UNK
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.processes import usable_threads

# On a CPU that operator takes many times as long as the two that it replaces.
_SLOWER = ["SkipLayerNormFusion"]
_MOST_BATCHES = 4  # at once; more would only wait for Python's lock
# Larger batches than these overflow the processor's caches.
_BATCH = 2304  # source tokens times the beam
_LOGITS, _FEWEST_ROWS = 1 << 20, 96  # Fewer hypotheses than that would wait for the weights.
_MOST_BY_TOP_K = 128  # For more, numpy's vectorised sort is faster.
_TABLES = {"arr_0": "weight", "arr_1": "scales"}  # the names in formats 1 and 2


def _session(path: Path, threads: int) -> Any:
    import onnxruntime  # It takes a while, and a checkpoint may never need it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # An arena and planned buffers make small operators a tenth faster, and large ones only take more memory.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = path.stem in SEARCHES.values()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The graphs take turns.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER)


def _normalized(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _mean_probability(each: Sequence[np.ndarray]) -> np.ndarray:
    """Average the probabilities of an ensemble, as logarithms. numpy's logaddexp is not vectorised."""
    peak = functools.reduce(np.maximum, each).clip(np.finfo(np.float32).min)
    total = sum(np.exp(log_probs - peak) for log_probs in each)
    with np.errstate(divide="ignore"):
        return np.log(total / np.float32(len(each))) + peak


def _passing(mass: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return the index [..., 1] at which a running sum reaches `level` [..., 1], or else its own end."""
    return (mass < np.minimum(level, mass[..., -1:])).sum(-1, keepdims=True)


class Graphs:
    """One model's graphs. They are all read at once, so a later export to their folder cannot mix two models."""

    def __init__(
        self, paths: Sequence[Path], pasts: list[list[int]], columns: int, threads: int, version: int = FORMAT
    ) -> None:
        # Threads gain more from a batch each than from sharing an operator. Any others help with all batches.
        at_once = min(threads, _MOST_BATCHES)
        scale, for_operators = threads // at_once, 1 + threads - at_once
        self.pace = Pace(at_once, scale * _BATCH, scale * max(_LOGITS // columns, _FEWEST_ROWS))
        self.graphs = {path.stem: _session(path, for_operators) for path in paths if path.suffix == ".onnx"}
        self.inputs = {
            name: {each.name for each in graph.get_inputs()} for name, graph in self.graphs.items()
        }
        self.pasts = {f"past_{index}": shape for index, shape in enumerate(pasts)}
        self.gives_attention = len(self.graphs["decoder"].get_outputs()) > 1 + len(pasts)
        self.columns, self.version = columns, version
        self.encoded = {  # the name of each output of the encoder that the steps read
            name: output.name
            for index, output in enumerate(self.graphs["encoder"].get_outputs())
            if (name := f"encoded_{index}") in self.inputs["decoder"]
        }
        # For a shortlist: the projection's weight [V, d], with any scales and bias [V].
        tables: Any = next((np.load(path) for path in paths if path.name == PROJECTION), {})
        self.projection = {_TABLES.get(name, name): table for name, table in tables.items()}

    def encode(self, source: np.ndarray, allowed: Allowed | None) -> dict[str, np.ndarray]:
        """Return the inputs of the steps that have a row for each sentence, and never change."""
        encoded = self.graphs["encoder"].run(list(self.encoded.values()), {"source": source})
        mask = {"mask": allowed.mask.copy()} if allowed else {}
        return dict(zip(self.encoded, encoded, strict=True)) | mask

    def search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        allowed = config.allowed
        graph = SEARCHES["shortlist" if allowed else "output"]
        columns = len(allowed.tokens) if allowed else self.columns
        if graph not in self.graphs or not suits_loop(config, len(source), columns):
            return None
        tables = {f"all_{name}": table for name, table in self.projection.items()}
        shared = tables | {"columns": allowed.tokens} if allowed else {}
        pasts = {f"first_{name}": shape for name, shape in self.pasts.items()}
        state = State(self.encode(source, allowed), pasts, len(source))
        loop = Loop(self.graphs[graph], self.inputs[graph], columns, self.version > 2)
        return search_in_graph(loop, state, shared, len(source), config)


class _Steps:
    """One model's state for one batch."""

    def __init__(self, model: Graphs, source: np.ndarray, allowed: Allowed | None) -> None:
        self.model, self.allowed = model, allowed
        self.state = State(model.encode(source, allowed), model.pasts, len(source))
        tables = model.projection.items()
        self.given = {name: table[allowed.tokens].T.copy() for name, table in tables} if allowed else {}
        self.decoder = model.graphs["decoder"]
        self.output = model.graphs["shortlist" if self.given else "output"]

    def advance(self, inputs: dict[str, np.ndarray]) -> None:
        arrays, given = self.state.arrays, self.state.arrays | inputs
        self.features, *outputs = self.decoder.run(
            None, {name: given[name] for name in self.model.inputs["decoder"]}
        )
        arrays.update(zip(self.model.pasts, outputs, strict=False))
        self.state.slots.append(self.features.shape[1])
        self.attention = outputs[-1]  # [B, heads, W, S], if the model `gives_attention`

    def log_probs(self) -> np.ndarray:
        features, arrays = self.features, self.state.arrays
        if self.given:
            return self.output.run(None, {"features": features, "mask": arrays["mask"], **self.given})[0]
        (log_probs,) = self.output.run(None, {"features": features})
        return (
            _normalized(log_probs[..., self.allowed.tokens] + arrays["mask"]) if self.allowed else log_probs
        )

    def regroup(self, sentences: np.ndarray | None, parents: np.ndarray) -> None:
        if sentences is not None:
            self.state.keep_rows(sentences)
        if self.model.version > 2:  # Older graphs reckon relative positions from the number of slots.
            self.state.compact(parents)


class OnnxDecoder:
    log_probs: np.ndarray  # [B, W, V]

    def __init__(self, models: Sequence[Graphs], source: np.ndarray, config: SearchConfig) -> None:
        self.steps = [_Steps(model, source, config.allowed) for model in models]
        self.temperature, self.candidates = config.temperature, models[0].graphs["candidates"]
        self.parents, self.position = np.zeros((len(source), 1), np.int64), 0

    def advance(self, tokens: np.ndarray) -> None:
        inputs = {"tokens": tokens, "parents": self.parents, "position": np.array([self.position])}
        for steps in self.steps:
            steps.advance(inputs)
        self.position += 1

    def predict(self) -> None:
        self.log_probs = np.empty(0)  # This frees the last step's.
        each = [steps.log_probs() for steps in self.steps]
        if self.temperature != 1:
            each = [_normalized(log_probs / self.temperature) for log_probs in each]
        self.log_probs = each[0] if len(each) == 1 else _mean_probability(each)

    def step(self, rules: Rules) -> None:
        self.advance(rules.paths[:, :, -1])
        self.predict()
        rules.apply(self.log_probs)

    def _best(self, log_probs: np.ndarray, sums: np.ndarray, count: int) -> list[np.ndarray]:
        batch, width, vocabulary = log_probs.shape
        grouped = log_probs.reshape(batch, width, -1, size := group_size(vocabulary, count))
        inputs = {"grouped": grouped, "flat": grouped.reshape(batch, -1, size), "sums": sums}
        return self.candidates.run(None, inputs | {"count": np.array([count])})

    def best(self, sums: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        log_probs = self.log_probs
        if (lacking := count - log_probs.shape[2]) > 0:  # a wide beam over a tiny vocabulary
            log_probs = np.pad(log_probs, [(0, 0), (0, 0), (0, lacking)], constant_values=-np.inf)
        totals, parents, tokens = self._best(log_probs, sums, count)
        if lacking > 0:
            tokens[tokens >= self.log_probs.shape[2]] = UNK
        return totals, parents, tokens

    def top(self, count: int, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        log_probs = self.log_probs if rows is None else self.log_probs[rows]
        batch, width, vocabulary = log_probs.shape
        if (count := min(count, vocabulary)) > _MOST_BY_TOP_K:
            tokens = np.argpartition(log_probs, -count)[..., -count:]
            order = np.argsort(-(values := np.take_along_axis(log_probs, tokens, 2)))
            return np.take_along_axis(values, order, 2), np.take_along_axis(tokens, order, 2)
        each = log_probs.reshape(-1, 1, vocabulary)
        values, _, tokens = self._best(each, np.zeros((len(each), 1), np.float32), count)
        return values.reshape(batch, width, -1), tokens.reshape(batch, width, -1)

    def at(self, tokens: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.log_probs, tokens, 2)

    def draw(self, uniform: np.ndarray) -> np.ndarray:
        """Draw a group of words first, and then one of them, since a running sum over all is slow."""
        size = group_size(self.log_probs.shape[2], 1)
        weights = np.exp(self.log_probs - self.log_probs.max(2, keepdims=True)).reshape(
            *uniform.shape[:2], -1, size
        )
        totals = np.einsum("bwgs->bwg", weights)
        mass = totals.cumsum(2, dtype=float)
        group = _passing(mass, level := uniform * mass[..., -1:])
        members = np.take_along_axis(weights, group[..., None], 2)[:, :, 0]
        rest = level - np.take_along_axis(mass - totals, group, 2)
        return group * size + _passing(members.cumsum(2, dtype=float), rest.clip(np.finfo(float).tiny))

    def regroup(self, sentences: np.ndarray | None, parents: np.ndarray) -> None:
        self.parents = parents
        for steps in self.steps:
            steps.regroup(sentences, parents)


class OnnxEngine:
    def __init__(
        self,
        models: Sequence[Graphs],
        max_positions: tuple[int, int],
        length_ratio: float,
        shortlist: Shortlist | None,
    ) -> None:
        reuse_freed_memory()
        self.models, self.max_positions = models, max_positions
        self.length_ratio, self.shortlist = length_ratio, shortlist

    @classmethod
    def of(cls, folders: Sequence[Folder]) -> "OnnxEngine":
        columns, threads = FIRST_ID + len(folders[0].codecs[1].symbols), usable_threads()
        models = [
            Graphs([each.path / name for name in each.files], each.facts.pasts, columns, threads, each.format)
            for each in folders
        ]
        source, target = np.min([each.facts.max_positions for each in folders], axis=0).tolist()
        listed = all(SHORTLIST in each.files for each in folders)
        shortlist = Shortlist(**np.load(folders[0].path / SHORTLIST)) if listed else None
        return cls(models, (source, target), max(each.facts.length_ratio for each in folders), shortlist)

    def expect(self, tokens: int) -> Pace:
        return min(model.pace for model in self.models)

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Decoder:
        return OnnxDecoder(self.models, source, config)

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return self.models[0].search(source, config) if len(self.models) == 1 else None

    def _forced(
        self, source: np.ndarray, target: np.ndarray
    ) -> Iterator[tuple[OnnxDecoder, np.ndarray, int]]:
        """Yield the decoder as it predicts each column of `target`, the rows that reach so far, and the column."""
        decoder = OnnxDecoder(self.models, source, SearchConfig(1, target.shape[1]))
        rows, previous = np.arange(len(source)), np.full((len(source), 1), EOS)
        for column in range(target.shape[1]):
            if column and not (alive := (target[rows, column:] != PAD).any(1)).all():
                if not alive.any():
                    return
                kept = survivors(alive)
                rows, previous = rows[kept], previous[kept]
                decoder.regroup(kept, np.zeros_like(previous))
            decoder.advance(previous)
            yield decoder, rows, column
            previous = target[rows, column, None]

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        scores = np.zeros(target.shape, np.float32)
        for decoder, rows, column in self._forced(source, target):
            decoder.predict()
            scores[rows, column] = decoder.at(target[rows, column, None, None])[:, 0, 0]
        return scores

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        if not all(model.gives_attention for model in self.models):
            raise UserError(
                "this ONNX folder gives no alignments, as an older release wrote it; export it again"
            )
        weights = np.zeros((*target.shape, source.shape[1]), np.float32)
        for decoder, rows, column in self._forced(source, target):
            for steps in decoder.steps:
                weights[rows, column] += steps.attention.reshape(len(rows), -1, source.shape[1]).mean(1)
        return weights / len(self.models)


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
        source, target, OnnxEngine.of(folders), first.facts.splits_sentences, first.facts.generation
    )
