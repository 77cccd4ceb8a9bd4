"""One direction of a multilingual model as an engine of its own, so that the searches never see a tag."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairseq_ext.decoding.search import Decoder, Engine, Hypothesis, Pace, Rules, SearchConfig
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import PAD


class _ForcedStart:
    """A decoder that reads a prefix before its first step."""

    def __init__(self, decoder: Decoder, prefix: Sequence[int]) -> None:
        self.decoder, self.prefix = decoder, prefix

    def __getattr__(self, name: str) -> Any:
        return getattr(self.decoder, name)

    def step(self, rules: Rules) -> None:
        for token in self.prefix:
            self.decoder.step(rules)
            self.decoder.regroup(None, np.zeros(rules.paths.shape[:2], np.int64))
            rules = rules._replace(paths=np.full_like(rules.paths, token))
        self.prefix = ()
        self.decoder.step(rules)


class Prefixed:
    """An engine that starts each source and each translation with given ids. They count in no length or score."""

    def __init__(self, engine: Engine, source: Sequence[int], target: Sequence[int]) -> None:
        self.engine, self.source, self.target = engine, source, target
        self.max_positions = engine.max_positions[0] - len(source), engine.max_positions[1] - len(target)
        self.length_ratio, self.shortlist = engine.length_ratio, engine.shortlist

    def _sources(self, source: np.ndarray) -> np.ndarray:
        """Put the prefix between each row's padding and its tokens."""
        longer = np.pad(source, [(0, 0), (len(self.source), 0)], constant_values=PAD)
        columns = (source == PAD).sum(1, keepdims=True) + np.arange(len(self.source))
        longer[np.arange(len(source))[:, None], columns] = self.source
        return longer

    def _targets(self, target: np.ndarray) -> np.ndarray:
        return np.hstack([np.tile(np.array(self.target, target.dtype), (len(target), 1)), target])

    def expect(self, tokens: int) -> Pace:
        return self.engine.expect(tokens)

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Any:
        decoder = self.engine.decoder(self._sources(source), config)
        return _ForcedStart(decoder, self.target) if self.target else decoder

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return None if self.target else self.engine.whole_search(self._sources(source), config)

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.engine.score(self._sources(source), self._targets(target))[:, len(self.target) :]

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        weights = self.engine.attention(self._sources(source), self._targets(target))
        return weights[:, len(self.target) :, len(self.source) :]


def in_direction(engine: Engine, source: Codec, target: Codec) -> Engine:
    """Return the engine with these codecs' prefixes, in place of any that it has."""
    engine = engine.engine if isinstance(engine, Prefixed) else engine
    return (
        Prefixed(engine, source.prefix_ids, target.prefix_ids) if source.prefix or target.prefix else engine
    )
