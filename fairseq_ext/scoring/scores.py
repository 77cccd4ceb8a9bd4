"""Corpus scores with their signatures, and the paired bootstrap test against a baseline."""

import functools
import logging
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress, zip_longest
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric

from fairseq_ext.scoring.fairseq_text import detokenized
from fairseq_ext.scoring.languages import tokenizer_for
from fairseq_ext.scoring.protocols import PROTOCOLS
from fairseq_ext.scoring.symptoms import warn_of_missing_capitals, warn_of_symptoms
from fairseq_ext.text.languages import base_language
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)

FEW_LINES = 100  # A bootstrap over fewer lines than this draws a warning.


@dataclass(frozen=True)
class Comparison:
    """A baseline's score, and how often resampling the lines alone gives so large a difference."""

    score: float
    p_value: float


@dataclass(frozen=True)
class Measure:
    score: float
    signature: str
    baseline: Comparison | None = None

    def to_json(self, key: str) -> dict[str, Any]:
        fields: dict[str, Any] = {key: self.score, f"{key}_signature": self.signature}
        if self.baseline:
            fields[f"{key}_baseline"] = asdict(self.baseline)
        return fields

    def describe(self) -> str:
        text = f"{self.score:6.2f}"
        if other := self.baseline:
            text += (
                f"  baseline {other.score:6.2f}  {self.score - other.score:+6.2f}  p = {other.p_value:.3f}"
            )
        return f"{text}  {self.signature}"


@dataclass(frozen=True)
class Scores:
    sacrebleu: Measure
    sacrebleu_chrf: Measure
    protocols: Mapping[str, Measure]
    lowercase: bool = False

    @property
    def bleu(self) -> float:
        return self.sacrebleu.score

    @property
    def chrf(self) -> float:
        return self.sacrebleu_chrf.score

    def to_json(self) -> dict[str, Any]:
        return {
            **self.sacrebleu.to_json("bleu"),
            **self.sacrebleu_chrf.to_json("chrf"),
            "protocols": {name: measure.to_json("bleu") for name, measure in self.protocols.items()},
        }

    def by_label(self) -> dict[str, Measure]:
        rows = {"sacreBLEU": self.sacrebleu, "chrF": self.sacrebleu_chrf}
        rows |= {f"{name} BLEU": measure for name, measure in self.protocols.items()}
        if self.lowercase:
            rows = {f"{label} (uncased)": measure for label, measure in rows.items()}
        return rows

    def describe(self) -> str:
        """Return one labelled line for each score."""
        width = max(map(len, rows := self.by_label()))
        return "\n".join(f"{label:<{width}} {measure.describe()}" for label, measure in rows.items())


def _check(texts: Mapping[str, Sequence[str]], count: int) -> None:
    for name, lines in texts.items():
        if isinstance(lines, str):
            raise UserError(f"{name}: got one string; pass a list of lines")
        if len(lines) != count:
            raise UserError(f"{count:,} hypotheses but {len(lines):,} lines in {name}; give one for each")
    if not count:
        raise UserError("there are no lines to score; give at least one hypothesis and its reference")


def _composed(lines: Iterable[str]) -> list[str]:
    """Compose decomposed accents. A line that NFC would not shorten is scored as it stands, as sacreBLEU does."""
    return [min(line, unicodedata.normalize("NFC", line), key=len) for line in lines]


def _present(lines: Iterable[str], rewrite: Callable[[str], str] = str) -> list[Any]:
    """Mark blank references as absent. sacreBLEU would give them length 0, which cancels the brevity penalty."""
    return [rewrite(line) if line.strip() else None for line in lines]


def corpus_score(metric: Metric, hypotheses: Sequence[str], rows: Sequence[Sequence[str]]) -> Any:
    """Return sacreBLEU's own result under the rules of `score`. `rows` has each sentence's references."""
    kept = [(line, *row) for line, row in zip(hypotheses, rows, strict=True) if any(map(str.strip, row))]
    if not kept:
        return metric.corpus_score([""], [[""]])
    system, *references = map(_composed, zip_longest(*kept, fillvalue=""))
    return metric.corpus_score(system, list(map(_present, references)))


def _compare(metric: Metric, hypotheses: list[str], baseline: list[str]) -> tuple[float, str, Comparison]:
    from sacrebleu.significance import PairedTest  # This imports numpy.

    systems: list[tuple[str, Sequence[str]]] = [("baseline", baseline), ("system", hypotheses)]
    signatures, results = PairedTest(systems, {"metric": metric}, references=None, test_type="bs")()
    ((name, signature),) = signatures.items()
    theirs: Any = results[name][0]
    ours: Any = results[name][1]
    # sacreBLEU counts only strictly larger differences, so a system differs "significantly" from itself.
    p_value = 1.0 if ours.score == theirs.score else ours.p_value
    return ours.score, str(signature), Comparison(theirs.score, p_value)


def score(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str,
    protocols: Sequence[str] = (),
    *,
    baseline: Sequence[str] | None = None,
    lowercase: bool = False,
    tokenized: bool = False,
) -> Scores:
    """Score raw, detokenised translations.

    `references` holds whole translations of the test set, each with one line for each hypothesis.
    A blank line means that there is no reference, and a sentence without any is left out.
    With `baseline`, another system's lines, every score gets a paired bootstrap test against it.
    With `lowercase`, every score ignores case.
    With `tokenized`, all lines are Moses's tokens instead. Protocols count those, and the other scores undo Moses.
    """
    if not references:
        raise UserError("there is no reference to score against; give at least one")
    texts = {"the hypotheses": hypotheses}
    texts |= {f"reference {number}": lines for number, lines in enumerate(references, start=1)}
    if baseline is not None:
        texts["the baseline"] = baseline
    _check(texts, len(hypotheses))
    for name in protocols:
        if name not in PROTOCOLS:
            raise UserError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
        PROTOCOLS[name].check(language)
    tokenizer = tokenizer_for(language, references[0])
    if protocols and tokenizer == "char":
        raise UserError(
            "the protocols use Moses, which cannot segment the references' script; leave them out"
        )

    @functools.cache
    def raw(line: str) -> str:
        return detokenized([line], language)[0] if tokenized else line

    for name, lines in texts.items():
        warn_of_symptoms(list(map(raw, lines)), name)

    referenced = [any(map(str.strip, row)) for row in zip(*references, strict=True)]
    if not any(referenced):
        raise UserError("every reference is blank; give the translations to score against")
    if left_out := referenced.count(False):
        logger.info(f"left out {left_out:,} of {len(referenced):,} sentences, which have no reference")
    hypotheses, *references = (_composed(compress(lines, referenced)) for lines in (hypotheses, *references))
    if baseline is not None:
        baseline = _composed(compress(baseline, referenced))
    if not lowercase:
        warn_of_missing_capitals(hypotheses, "the hypotheses", references)
        if baseline is not None:
            warn_of_missing_capitals(baseline, "the baseline", references)
    if baseline is not None and len(baseline) < FEW_LINES:
        logger.warning("warning: a bootstrap over fewer than %d lines gives unreliable p-values", FEW_LINES)

    def measure(
        kind: Callable[..., Metric], rewrite: Callable[[str], str] = raw, label: str = "", **options: Any
    ) -> Measure:
        metric = kind(references=[_present(lines, rewrite) for lines in references], **options)
        system = list(map(rewrite, hypotheses))
        if baseline is None:
            return Measure(metric.corpus_score(system, None).score, f"{label}{metric.get_signature()}")
        value, signature, comparison = _compare(metric, system, list(map(rewrite, baseline)))
        return Measure(value, label + signature, comparison)

    chosen = {name: PROTOCOLS[name] for name in protocols}
    if lowercase:
        chosen = {name: replace(protocol, lowercase=True) for name, protocol in chosen.items()}
    caseless = any(all(line == line.lower() for line in lines) for lines in (hypotheses, references[0]))
    # `force` silences sacreBLEU's advice on tokenised text, which names a parameter that users cannot reach.
    return Scores(
        sacrebleu=measure(BLEU, lowercase=lowercase, tokenize=tokenizer, force=True),
        sacrebleu_chrf=measure(CHRF, lowercase=lowercase),
        protocols={
            name: measure(
                BLEU,
                protocol.rewriter(language, caseless, tokenized),
                f"protocol:{name}|lang:{base_language(language)}|",
                lowercase=protocol.lowercase,
                tokenize="none",
                smooth_method="none",  # as in Moses's multi-bleu.perl
                force=True,
            )
            for name, protocol in chosen.items()
        },
        lowercase=lowercase,
    )
