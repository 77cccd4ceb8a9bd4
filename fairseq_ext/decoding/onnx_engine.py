"""Exported models on ONNX Runtime, without torch."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from fairseq_ext.decoding.onnx_folder import PROJECTION
from fairseq_ext.decoding.search import Allowed, Decoder, Rules, SearchConfig, group_size
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.utils.allocator import reuse_freed_memory
from fairseq_ext.utils.defaults import EOS, UNK
from fairseq_ext.utils.processes import usable_threads

# On a CPU that operator takes many times as long as the two that it replaces.
_SLOWER = ["SkipLayerNormFusion"]
_BEST = ["totals", "parents", "tokens"]


def _session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_threads(), 3
    options.enable_mem_pattern = False  # every step has other shapes
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the graphs take turns at the cores
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER)


def _normalized(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class _Model:
    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self.folder, self.first_pasts = folder, description["pasts"]
        self.encoder, self.decoder, self.output, self.candidates = (
            _session(folder / f"{name}.onnx") for name in ("encoder", "decoder", "output", "candidates")
        )
        self.inputs = {each.name for each in self.decoder.get_inputs()}
        self.encoded = {
            name: output.name
            for index, output in enumerate(self.encoder.get_outputs())
            if (name := f"encoded_{index}") in self.inputs
        }
        self.outputs = [each.name for each in self.decoder.get_outputs()]
        self.pasts = [f"past_{index}" for index in range(len(self.first_pasts))]
        self.has_projection = PROJECTION in description["files"]

    @functools.cached_property
    def short(self) -> tuple[Any, list[np.ndarray]]:
        """The output graph for a shortlist, and the weight [V, d] with any scales [V]."""
        return _session(self.folder / "shortlist.onnx"), list(np.load(self.folder / PROJECTION).values())


class _Steps:
    """One model's state for one batch."""

    def __init__(self, model: _Model, source: np.ndarray, allowed: Allowed | None) -> None:
        self.model, self.allowed = model, allowed
        encoded = model.encoder.run(list(model.encoded.values()), {"source": source})
        pasts = (np.zeros((len(source), *shape), np.float32) for shape in model.first_pasts)
        self.state = dict(zip([*model.encoded, *model.pasts], [*encoded, *pasts], strict=True))
        self.output, self.given = model.output, {}
        self.mask = allowed.mask if allowed else None
        if allowed and model.has_projection:
            self.output, table = model.short
            parts = (np.ascontiguousarray(each[allowed.tokens].T) for each in table)
            self.given = dict(zip(("weight", "scales"), parts, strict=False))

    def __call__(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        model = self.model
        features, *presents = model.decoder.run(
            model.outputs, self.state | {name: inputs[name] for name in inputs.keys() & model.inputs}
        )
        self.state.update(zip(model.pasts, presents, strict=True))
        if self.given:
            return self.output.run(None, {"features": features, "mask": self.mask, **self.given})[0]
        (log_probs,) = self.output.run(None, {"features": features})
        return _normalized(log_probs[..., self.allowed.tokens] + self.mask) if self.allowed else log_probs

    def select(self, order: np.ndarray) -> None:
        """Only the sentences that move are copied."""
        moved = np.flatnonzero(order != np.arange(len(order)))
        origins = order[moved]
        for name, store in self.state.items():
            store[moved] = store[origins]
            self.state[name] = store[: len(order)]
        self.mask = None if self.mask is None else self.mask[order]


class OnnxDecoder:
    log_probs: np.ndarray  # [B, W, V]

    def __init__(self, models: Sequence[_Model], source: np.ndarray, config: SearchConfig) -> None:
        self.steps, self.temperature = (
            [_Steps(model, source, config.allowed) for model in models],
            config.temperature,
        )
        self.candidates = models[0].candidates
        self.parents, self.position = np.zeros((len(source), 1), np.int64), 0

    def advance(self, tokens: np.ndarray) -> None:
        inputs = {"tokens": tokens, "parents": self.parents, "position": np.array([self.position])}
        each = [steps(inputs) for steps in self.steps]
        if self.temperature != 1:
            each = [_normalized(own / self.temperature) for own in each]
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
        for steps in self.steps if sentences is not None else ():
            assert sentences is not None
            steps.select(sentences)


class OnnxEngine:
    def __init__(self, folders: Sequence[Path], descriptions: Sequence[dict[str, Any]]) -> None:
        reuse_freed_memory()
        self.models = [_Model(*each) for each in zip(folders, descriptions, strict=True)]
        source, target = np.min([own["max_positions"] for own in descriptions], axis=0).tolist()
        self.max_positions = source, target
        self.shortlist: Shortlist | None = None

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Decoder:
        return OnnxDecoder(self.models, source, config)

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        decoder, found = (
            OnnxDecoder(self.models, source, SearchConfig(1, target.shape[1], 0, 1.0, 0.0, EOS)),
            [],
        )
        previous = np.full((len(source), 1), EOS)
        for tokens in target.T[..., None]:
            decoder.advance(previous)
            found.append(decoder.at((previous := tokens)[..., None])[:, 0, 0])
        return np.stack(found, axis=1)
