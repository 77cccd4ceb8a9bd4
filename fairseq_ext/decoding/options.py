"""The options of `translate`. Each field is the flag of the same name, spelt as fairseq spells it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from fairseq_ext.text.glossary import Glossary
from fairseq_ext.utils.defaults import WIDEST, Decoding
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import (
    NATURAL,
    POSITIVE,
    Rule,
    between,
    check_options,
    dashed,
    option,
    options_of,
)

_NGRAM: Rule = (lambda value: value == 0 or value > 1, "0, or at least 2")
_SHARE: Rule = (lambda value: 0 < value <= 1, "above 0 and at most 1")


@dataclass(frozen=True, kw_only=True)
class Options:
    beam: int | None = option(
        None,
        f"beam size (default: an imported model's, {Decoding.beam}, or --nbest)",
        rule=between(1, WIDEST),
    )
    nbest: int = option(1, "translations to write for each line", rule=between(1, WIDEST))
    lenpen: float = option(Decoding.lenpen, "length penalty", rule=(math.isfinite, "a number"))
    max_len_a: float | None = option(
        None,
        "a translation has at most A x + B tokens, for x source tokens (default: from the training data)",
        rule=NATURAL,
        metavar="A",
    )
    max_len_b: int = option(Decoding.max_len_b, "the B of that limit", rule=NATURAL, metavar="B")
    min_len: int = option(1, "fewest tokens in a translation", rule=NATURAL)
    no_repeat_ngram_size: int = option(0, "never write the same N tokens twice", rule=_NGRAM)
    temperature: float = option(1.0, "divides the logits", rule=POSITIVE)
    sampling: bool = option(False, "draw each token at random, instead of searching")
    sampling_topk: int | None = option(
        None, "sample among the N likeliest", rule=POSITIVE, aliases=("top_k",)
    )
    sampling_topp: float | None = option(
        None, "sample among the likeliest tokens that make up X", rule=_SHARE, aliases=("top_p",)
    )
    seed: int = option(1, "seed of the sampling", rule=NATURAL)
    terms: Glossary | Mapping[str, str] | str | os.PathLike[str] | None = option(
        None, "a glossary: on each line a source term, a tab and its target term", metavar="F"
    )
    split: bool | None = option(None, "translate sentence by sentence (default: as the model was trained)")
    protect: bool = True
    protect_pattern: str | Sequence[str] = ()  # regular expressions for further text that must not change
    shortlist: bool = option(False, "choose among the likely words alone (inexact)")
    max_tokens: int = option(Decoding.max_tokens, "source tokens in a batch", rule=POSITIVE)
    least_limit: int = 0  # an imported model's limit on a translation's tokens, to which A x + B is raised
    on_step: Callable[[], None] | None = (
        None  # is called between steps, in any thread, and may raise to stop them
    )
    one_thread: bool = False  # whether the caller's other threads occupy the cores

    @classmethod
    def over(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> "Options":
        """Return the given options, with a model's `defaults` for those that they leave open."""
        given = {_ALIASES.get(name, name): value for name, value in given.items()}
        if unknown := given.keys() - cls.__dataclass_fields__:
            raise UserError(
                f"{min(unknown)}= is no option of a search; the precision and languages go to load"
            )
        asked, kept = cls(**given), dict(defaults)
        if (beam := kept.pop("beam", None)) and not (asked.samples or asked.beam):
            given = {**given, "beam": max(beam, asked.nbest)}
        if asked.max_len_a is not None or "max_len_b" in given:
            kept = {name: value for name, value in kept.items() if name not in ("least_limit", "min_len")}
        return cls(**{**kept, **given}) if defaults else asked

    @property
    def samples(self) -> bool:
        return self.sampling or self.sampling_topk is not None or self.sampling_topp is not None

    @property
    def width(self) -> int:
        return self.nbest if self.samples else self.beam or max(Decoding.beam, self.nbest)

    def flags(self) -> dict[str, object]:
        """Return the options that shape the output, apart from the glossary, by their flags."""
        left_out = "terms", "max_tokens", "least_limit", "on_step", "one_thread", "protect_pattern"
        found = {dashed(name): value for name, value in vars(self).items() if name not in left_out}
        patterns = [pattern.pattern for pattern in self.patterns()]
        return found | {"--protect-pattern": patterns} if patterns else found

    def patterns(self) -> list[regex.Pattern[str]]:
        given = self.protect_pattern
        try:
            return [regex.compile(each) for each in ([given] if isinstance(given, str) else given)]
        except regex.error as error:
            raise UserError(f"--protect-pattern {error.pattern} is no regular expression: {error}") from None

    def glossary(self) -> Glossary | None:
        if self.terms is None or isinstance(self.terms, Glossary):
            return self.terms
        return Glossary(self.terms) if isinstance(self.terms, Mapping) else Glossary.read(self.terms)

    def __post_init__(self) -> None:
        check_options(self)
        ratio = Decoding.max_len_a if self.max_len_a is None else self.max_len_a
        if self.max_len_b < 1 - ratio:
            raise UserError(f"--max-len-b is {self.max_len_b}, but must be enough for a token")
        if self.patterns() and not self.protect:
            raise UserError("--protect-pattern contradicts --no-protect; drop one")
        if self.samples and self.beam not in (None, self.nbest):
            raise UserError("sampling has no beam; drop --beam, and ask for more samples with --nbest")
        if self.samples and self.terms is not None:
            raise UserError("--terms needs beam search; drop it, or the sampling flags")
        if not ratio and self.min_len > self.max_len_b:
            raise UserError(f"--min-len {self.min_len} is above --max-len-b {self.max_len_b}; change one")
        if self.nbest > self.width:
            raise UserError(f"--nbest {self.nbest} is above --beam {self.beam}; raise or drop --beam")
        if self.seed != Options.seed and not self.samples:
            raise UserError("--seed changes only sampling; add --sampling, or drop it")


_ALIASES = {alias: name for name, each in options_of(Options).items() for alias in each.aliases}
