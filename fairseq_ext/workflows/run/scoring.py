"""Scoring a run's model in this process: BLEU and chrF, or a language model's perplexity."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from tabulate import tabulate

from fairseq_ext.api import load_directions
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.plugin.loading import dictionary_of, parse_flags
from fairseq_ext.scoring.scores import Scores
from fairseq_ext.scoring.splits import score_split
from fairseq_ext.utils.files import write_text
from fairseq_ext.workflows.folder import Draft
from fairseq_ext.workflows.run.folder import BEFORE
from fairseq_ext.workflows.run.plan import Plan

logger = logging.getLogger(__name__)


def source_lines(data: DataFolder, split: str) -> list[str]:
    """A split's sources as `translate` takes them: raw, or in subwords if the data has no subword model."""
    if data.source_codec.subwords:
        return data.sources(split)
    return list(map(dictionary_of(data.source_codec.symbols).string, data.source_ids(split)))


def _comparison(scored: dict[str, Scores]) -> str:
    """One table of every score before and after fine-tuning, and below it the signatures."""
    rows, signatures = [], []
    for name, scores in scored.items():
        for number, (label, measure) in enumerate(scores.by_label().items()):
            after, start = measure.score, measure.baseline
            cells = (start.score, after, after - start.score, start.p_value) if start else (None, after)
            rows.append(["" if number else name, label, *cells])
            signatures.append(f"{label}: {measure.signature}\n")
    columns = ["test set", "", "before", "after", "difference", "p"]
    table = tabulate(rows, columns, floatfmt=["", "", ".2f", ".2f", "+.2f", ".3f"])
    return f"{table}\n\np is from a paired bootstrap over the lines.\n{''.join(dict.fromkeys(signatures))}"


def score_translation(plan: Plan, model: Path, draft: Draft) -> tuple[dict[str, Any], str]:
    """Translate the test sets as `translate` does, and return the scores for results.json and as text."""
    request = plan.request
    latest: dict[str, list[str]] = {}  # Each set's translations, which are the baseline of the next model's.
    scored: dict[str, Scores] = {}

    def score_tests(
        translator: LineTranslator, data: DataFolder, folder: Path, remark: str
    ) -> dict[str, Any]:
        language, found = data.target_lang, {}
        for split in data.test_splits:
            name = f"{split}.{data.source_lang}-{language}" if plan.pairs else split
            logger.info("translating %s%s", name, remark)
            searched = translator.search(source_lines(data, split), progress=True, **request.search)
            lines = [best.text for best, *_ in searched]
            cut = [number for number, (best, *_) in enumerate(searched, 1) if best.cut]
            write_text(draft(folder / f"{name}.hyp.{language}"), "".join(line + "\n" for line in lines))
            scores = score_split(lines, data, split, request.protocols, baseline=latest.get(name))
            latest[name], scored[f"{name} ({data.split_names[split]})"] = lines, scores
            found[split] = scores.to_json() | {"cut_lines": cut}
        tests = {split: {"name": data.split_names[split], **scores} for split, scores in found.items()}
        return found[data.test_splits[0]] | {"tests": tests}

    def score_model(model: Path, folder: Path, remark: str = "") -> dict[str, Any]:
        """Score the one direction, or each of the run's pairs that this model translates."""
        translators = load_directions(model, data=request.data, device=plan.machine.device)
        if not plan.pairs:
            return score_tests(translators[0], plan.data(), folder, remark)
        by_pair = {(each.source.language, each.target.language): each for each in translators}
        return {
            "pairs": {
                "-".join(pair): score_tests(by_pair[pair], DataFolder(request.data, *pair), folder, remark)
                for pair in plan.pairs
                if pair in by_pair
            }
        }

    if request.start and not request.student:
        before = score_model(request.start, request.out / BEFORE, ", before fine-tuning")
        return score_model(model, request.out) | {BEFORE: before}, _comparison(scored)
    results = score_model(model, request.out)
    return results, "".join(f"{name}\n{scores.describe()}\n" for name, scores in scored.items())


@contextlib.contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    """Send fairseq's log lines to this file alone."""
    handler = logging.FileHandler(log, "w", encoding="utf-8")
    with contextlib.closing(handler), contextlib.ExitStack() as undo:
        for each in map(logging.getLogger, ("fairseq", "fairseq_cli")):
            undo.callback(setattr, each, "propagate", each.propagate)
            undo.callback(each.setLevel, each.level)
            undo.callback(each.removeHandler, handler)
            each.propagate = False
            each.setLevel(logging.INFO)
            each.addHandler(handler)
        yield


def score_language_model(plan: Plan, model: Path) -> tuple[dict[str, Any], str]:
    """Call fairseq-eval-lm's function on the model, since the command only logs its result."""
    from fairseq_cli import eval_lm  # Importing it sets up logging.

    ((split, command),) = plan.tests.items()
    logger.info("+ %s", plan.commands()[-1])
    with _logging_to(plan.request.out / f"eval-{split}.log"):
        args = parse_flags(options.get_eval_lm_parser, [*command[1:], f"--path={model}"])
        perplexity = round(float(eval_lm.main(convert_namespace_to_omegaconf(args))["perplexity"]), 2)
    return {"perplexity": perplexity, "split": split}, f"{split} perplexity {perplexity:.2f}\n"
