"""A summary as plain text."""

from collections import defaultdict
from collections.abc import Iterator

from tabulate import tabulate

from fairseq_ext.inspection.summary import StackSummary, Summary, rounded
from fairseq_ext.nn import SUBLAYERS

WIDEST_MIXTURE = 32  # The table of mixing weights has at most this many columns.


def _costs(stack: StackSummary) -> str:
    rows = [(b.name, b.sublayers, b.parameters, b.macs, b.depth) for b in stack.blocks]
    rows.append(("total", "", stack.parameters, stack.macs, stack.depth))
    return tabulate(rows, ("block", "sublayers", "parameters", "MACs", "depth"), intfmt=",")


def _mixture(side: str, stack: StackSummary) -> Iterator[str]:
    if not stack.mixing_weights:
        return
    title, sources = f"{side} connections", len(stack.mixing_weights[0])
    if sources > WIDEST_MIXTURE:
        yield f"{title}: too many for a table; see --json or --html"
        return
    rows = [
        [reader, *("nan" if weight is None else rounded(weight, 2) if weight else "" for weight in row)]
        for reader, row in zip(stack.readers(), stack.mixing_weights, strict=True)
    ]
    headers = ["reader", *(f"y{source}" for source in range(sources))]
    table = tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * sources)
    yield f"{title}: the weight of the embedding (y0) and of each layer's output\n{table}"


def _alphas(side: str, stack: StackSummary) -> Iterator[str]:
    by_letter: defaultdict[str, dict[int, dict[str, object]]] = defaultdict(dict)
    for spectrum in stack.spectra:
        letter, _, name = spectrum.kind.partition(".")
        row = by_letter[letter].setdefault(spectrum.position, {"layer": spectrum.layer})
        row[name.removeprefix("unit.")] = f"{spectrum.alpha:.1f} ± {spectrum.sigma:.1f}"
    for letter, rows in by_letter.items():
        headers = {name: name for name in max(rows.values(), key=len)}
        cells = [dict.fromkeys(headers) | row for row in rows.values()]  # The deepest block sets the order.
        table = tabulate(cells, "keys", stralign="right")
        yield f"{side} {SUBLAYERS[letter].name}: alpha ± its standard error\n{table}"


def _sections(summary: Summary) -> Iterator[str]:
    facts = [
        ("architecture", summary.arch),
        ("parameters", f"{summary.parameters:,}"),
        ("MACs", f"{summary.macs:,} for {summary.workload()}"),
        ("layers", summary.layers()),
        ("depth", f"{summary.depth} projections in sequence"),
        ("vocabulary", " and ".join(f"{size:,}" for size in summary.vocabulary_sizes)),
    ]
    if summary.updates is not None:
        facts += [("updates", f"{summary.updates:,}"), ("reorderings", str(len(summary.reorderings)))]
    if summary.origin:
        facts += [("derived from", summary.origin["name"]), ("licence", summary.origin["licence"])]
    yield tabulate(facts, tablefmt="plain", disable_numparse=True)
    for side, stack in summary.stacks.items():
        yield f"{side}: {stack.describe()}\n{_costs(stack)}"
        yield from _mixture(side, stack)
        yield from _alphas(side, stack)


def describe(summary: Summary) -> str:
    return "\n\n".join(_sections(summary))
