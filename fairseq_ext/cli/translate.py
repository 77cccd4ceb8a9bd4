"""`fairseq-ext translate`: translate raw lines of text, or an HTML page."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fairseq_ext.api import load
from fairseq_ext.cli.arguments import add_options
from fairseq_ext.cli.decoding import add_decoding_arguments, add_model_arguments, opening, searching
from fairseq_ext.decoding.lines import LineTranslator, warn_of_capped
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.translation import Translation
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import refuse_existing, write_lines
from fairseq_ext.utils.text import OPENERS, arriving_lines, read_lines, reading

_PART, _A_LINE = 400_000, 100  # characters in a part, and what each line counts for beyond its own
# Suffixes that corpora use as language codes, such as .ts, .mo and .arb, are left out.
_STRUCTURED = re.compile(
    r"\.(po|pot|xlf|xliff|sdlxliff|tmx|json|jsonl|xml|sgm|yaml|yml|toml|ini|properties|strings|resx|ftl"
    r"|srt|vtt|ass|ssa|csv|tsv|md|rst|tex|svg|rtf|docx|xlsx|pptx|odt|epub|pdf)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--input", type=Path, metavar="F", help="UTF-8 text (default: standard input)")
    about = "plain lines, or a page whose markup is kept (default: by the suffix of --input, else text)"
    add("--format", choices=("text", "html"), help=about)
    add("--output", type=Path, metavar="F", help="a new file (default: standard output)")
    add_options(parser, Options, "nbest")
    add(
        "--json",
        action="store_true",
        help="write an object for each line: its text, score and whether it was cut",
    )
    add_decoding_arguments(parser)


def _format_of(path: Path | None) -> str:
    """Choose the format by the input's suffix, or by the one before `.gz` and its like."""
    suffix = (Path(path.stem) if path.suffix in OPENERS else path).suffix.lower() if path else ""
    if _STRUCTURED.fullmatch(suffix):
        raise UserError(
            f"{path} is a structured file, which translating its lines would garble; "
            "extract its text, or add --format text if it is plain text"
        )
    return "html" if suffix in (".html", ".htm", ".xhtml") else "text"


def _shown(found: list[Translation], args: argparse.Namespace) -> list[str]:
    """Return the output lines for one input line. Empty ones fill up an n-best list that is too short."""
    if not args.json:
        return [each.text for each in found] + [""] * (getattr(args, "nbest", 1) - len(found))
    objects = [{"text": each.text, "score": each.score, "cut": each.cut} for each in found]
    nbest = {"nbest": objects} if "nbest" in args else {}
    return [json.dumps(objects[0] | nbest, ensure_ascii=False)]


def _parts(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group lines into parts that are large enough to sort into batches, and small enough to take little memory."""
    part, size = [], 0
    for line in lines:
        part.append(line)
        if (size := size + len(line) + _A_LINE) >= _PART:
            yield part
            part, size = [], 0
    if part:
        yield part


def _lines(
    path: Path | None, translator: LineTranslator, search: dict[str, Any], args: argparse.Namespace
) -> Iterator[list[str]]:
    """Yield the output in parts, so that a pipe's lines are answered as they arrive."""
    stdin: Any = sys.stdin
    # A first reading refuses a faulty file before any work is done. A pipe can be read only once.
    total = sum(1 for _ in read_lines(path)) if path and path.is_file() else None
    arrivals = [read_lines(path)] if path else arriving_lines(stdin.buffer, "standard input")
    number = 1
    with tqdm(total=total, unit="line", disable=None if total else True, leave=False, delay=1) as bar:
        for lines in chain.from_iterable(map(_parts, arrivals)):
            found = translator.search(lines, first_number=number, progress=len(lines) > 1, **search)
            bar.clear()
            yield [line for nbest in found for line in _shown(nbest, args)]
            number += len(lines)
            bar.update(len(lines))


def _page(path: Path | None, translator: LineTranslator, search: dict[str, Any]) -> Iterator[list[str]]:
    from fairseq_ext.text.html import Html

    with reading(path) if path else nullcontext(sys.stdin.buffer) as stream:
        text = stream.read().decode(errors="surrogateescape")
    if bad := re.search("[\0\udc80-\udcff]", text):
        number = 1 + text.count("\n", 0, bad.start())
        raise UserError(f"{path or 'standard input'}, line {number}: not UTF-8; save the file as UTF-8")
    page = Html(text, translator.source.language, translator.target.language)
    found = [best for best, *_ in translator.search(page.lines, progress=True, warn=False, **search)]
    warn_of_capped(sorted({n for n, each in zip(page.line_numbers(), found, strict=True) if each.cut}))
    yield [page.rebuilt(each.text for each in found).removesuffix("\n")] if text else []


def run(args: argparse.Namespace) -> None:
    path = None if args.input == Path("-") else args.input
    is_html, search = (args.format or _format_of(path)) == "html", searching(args)
    if is_html and (args.json or "nbest" in args or "protect" in args):
        raise UserError("HTML is translated to one page with its tags; drop --json, --nbest and --no-protect")
    if args.output:
        refuse_existing(args.output)
    translator = load(args.models, **opening(args))
    translator.search([], **search)  # This refuses wrong options before any input is read.
    output = _page(path, translator, search) if is_html else _lines(path, translator, search, args)
    write_lines(args.output, output)
