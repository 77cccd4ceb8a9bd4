"""A study's tables: all of it in Markdown and CSV, and a paper's table in LaTeX."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from statistics import fmean, stdev
from typing import Any

from tabulate import tabulate

from fairseq_ext.scoring import PROTOCOLS
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.workflows.study.results import (
    Found,
    Study,
    label,
    main_metrics,
    metric_name,
    metrics,
    scores,
    values,
)

MOST_DECIMALS = 4
_LATEX = str.maketrans(
    {
        **{mark: "\\" + mark for mark in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
        **{
            "[": "{[}",
            "*": "{*}",
        },  # At the start of a row, these would be arguments of the row's end before.
    }
)
_ARROWS = {"better": r"\rlap{$^\uparrow$}", "worse": r"\rlap{$^\downarrow$}"}


def decimals(numbers: Iterable[float], fewest: int) -> int:
    """Choose the fewest decimals at which different numbers look different, and none looks like 0."""
    different = {0.0, *numbers}
    enough = (
        n for n in range(fewest, MOST_DECIMALS) if len({round(x, n) for x in different}) == len(different)
    )
    return next(enough, MOST_DECIMALS)


def _column(groups: Iterable[list[float]], fewest: int, plus_minus: str = " ± ") -> list[str]:
    """Write each group's mean and standard deviation, all with the same decimals."""
    groups = list(groups)
    digits = decimals(map(fmean, filter(None, groups)), fewest)
    return [
        plus_minus.join(f"{of(group):,.{digits}f}" for of in (fmean, stdev)[: len(group)]) for group in groups
    ]


def _score_column(study: Study, split: str, metric: str, plus_minus: str = " ± ") -> list[str]:
    return _column((scores(system, split, metric) for system in study["systems"].values()), 2, plus_minus)


def _cost_column(study: Study, key: str, fewest: int, unit: float = 1) -> list[str]:
    """Write a figure that each system has once, with no more decimals than keep the smallest from 0."""
    found = [system.get(key, math.nan) / unit for system in study["systems"].values()]
    digits = decimals([min(filter(math.isfinite, found), default=0)], fewest)
    return [f"{each:,.{digits}f}" if math.isfinite(each) else "" for each in found]


def describe(study: Study) -> str:
    """Say how the scores came about, as a caption does."""
    budget, search = study["budget"], study["search"]
    length = f"{budget['minutes']:g} minutes, in" if budget["minutes"] else f"{budget['updates']:,}"
    seeds = max(len(system["runs"]) for system in study["systems"].values())
    counts = sorted({test["references"] for test in study["tests"].values()})
    references = "one reference" if counts == [1] else f"{' or '.join(map(str, counts))} references"
    rebuilt = "" if study["raw_references"] else " rebuilt from tokens (not comparable with published scores)"
    names = " and ".join(
        metric_name(study, metric) + (f" ({PROTOCOLS[metric].summary})" if metric in PROTOCOLS else "")
        for metric in main_metrics(study)
    )
    return (
        f"Test {names} against {references}{rebuilt}, with beam {search.get('beam', Decoding.beam)} and length "
        f"penalty {search.get('lenpen', Decoding.lenpen):g}, after {length} updates of "
        f"{budget['tokens_per_update']:,} tokens. "
        + (f"Mean and standard deviation of {seeds} seeds." if seeds > 1 else "One seed.")
    )


# Markdown


def _plain(text: str) -> str:
    """Escape what Markdown would take for markup."""
    return re.sub(r"[\\|*`<\[&$~]|\b_|_\b", r"\\\g<0>", text)


def _table(rows: Iterable[Iterable[str]], headers: list[str]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _labels(study: Study) -> list[str]:
    return [_plain(label(system)) for system in study["systems"].values()]


def _overview(study: Study) -> str:
    columns = {
        "System": _labels(study),
        "Validation loss": _column((values(system, "loss") for system in study["systems"].values()), 3),
    }
    for metric in main_metrics(study):
        for split, test in study["tests"].items():
            columns[f"{_plain(test['name'])} {metric_name(study, metric)}"] = _score_column(
                study, split, metric
            )
    return _table(zip(*columns.values(), strict=True), list(columns))


def _difference(test: dict[str, Any]) -> str:
    lines, seeds = ("<0.001" if p < 0.0005 else f"{p:.3f}" for p in (max(test["p_lines"]), test["p_seeds"]))
    seeds = seeds if len(test["p_lines"]) > 1 else "one seed"
    text = f"{test['difference']:+.{decimals([test['difference']], 2)}f} ({lines}, {seeds})"
    return text if test["verdict"] == "unclear" else f"**{text}**"


def _test_set(study: Study, split: str) -> str:
    names, systems, rows = metrics(study), study["systems"], []
    columns = zip(_labels(study), *(_score_column(study, split, metric) for metric in names), strict=True)
    for system, cells in zip(systems.values(), columns, strict=True):
        for other, paired in ({system["against"]: system["paired"]} | system["also_paired"]).items():
            gaps = [_difference(paired["tests"][split][metric]) if paired else "" for metric in names]
            rows.append([*cells, _plain(systems[other]["label"]) if other else "", *gaps])
            cells = ("",) * len(cells)
    headers = [metric_name(study, metric) for metric in names]
    gaps = [f"Δ {headers[0]} (p lines, p seeds)", *(f"Δ {name}" for name in headers[1:])]
    return _table(rows, [f"On {_plain(study['tests'][split]['name'])}", *headers, "Against", *gaps])


def _cost(study: Study) -> str:
    systems = study["systems"].values()
    columns = {
        "System": _labels(study),
        "Parameters, M": _cost_column(study, "parameters", 2, 1e6),
        "MACs, M": _cost_column(study, "macs", 0, 1e6),
        "Updates": [
            f"{fmean(each):,.0f}" if (each := values(system, "updates")) else "" for system in systems
        ],
        "Training, minutes": _column((values(system, "minutes") for system in systems), 1),
        "Decoding, lines/s": _cost_column(study, "lines_per_second", 0),
    }
    return _table(zip(*columns.values(), strict=True), list(columns))


def _rates(study: Study) -> Iterator[str]:
    tuned = [system for system in study["systems"].values() if len(system["tuning"]) > 1]
    rates = sorted({rate for system in tuned for rate in system["tuning"]}, key=float)

    def cell(system: Found, rate: str) -> str:
        if rate not in system["tuning"]:
            return ""
        if (loss := system["tuning"][rate]) is None:
            return "failed"
        return f"**{loss:.3f}**" if rate == f"{system['rate']:g}" else f"{loss:.3f}"

    if rows := [[_plain(system["label"]), *(cell(system, rate) for rate in rates)] for system in tuned]:
        when = f"after {updates:,} updates " if (updates := study["budget"].get("tuning_updates")) else ""
        yield _table(rows, [f"Validation loss {when}at rate", *rates])


def markdown(study: Study) -> str:
    tests = (_test_set(study, split) for split in study["tests"])
    return "\n\n".join([_overview(study), describe(study), *tests, _cost(study), *_rates(study)]) + "\n"


# CSV


def _csv_row(study: Study, system: Found) -> dict[str, Any]:
    def summed(name: str, found: list[float]) -> dict[str, float | None]:
        return {name: fmean(found) if found else None, f"{name} sd": stdev(found) if found[1:] else None}

    row = {
        "System": system["label"],
        "Against": system["against"] and study["systems"][system["against"]]["label"],
        "Seeds": len(system["runs"]),
        "Failed": len(system["runs"]) - len(values(system, "seed")),
        "Rate": system["rate"],
        **summed("Validation loss", values(system, "loss")),
    }
    for metric in metrics(study):
        for split, test in study["tests"].items():
            name = f"{test['name']} {metric_name(study, metric)}"
            gap = system["paired"] and system["paired"]["tests"][split][metric]
            row |= summed(name, scores(system, split, metric)) | {
                f"{name} difference": gap and gap["difference"],
                f"{name} p lines": gap and max(gap["p_lines"]),
                f"{name} p seeds": gap["p_seeds"] if gap and row["Seeds"] > 1 else None,
            }
    return row | {
        "Parameters": system.get("parameters"),
        "MACs": system.get("macs"),
        **summed("Training minutes", values(system, "minutes")),
        "Decoding lines/s": system.get("lines_per_second"),
    }


def spreadsheet_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def comma_separated(study: Study) -> str:
    """Write a row for each system, with unrounded numbers."""
    rows, text = [_csv_row(study, system) for system in study["systems"].values()], io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_cell, row) for row in (rows[0], *map(dict.values, rows)))
    return text.getvalue()


# LaTeX


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))  # Two hyphens would become a dash.


def _arrow(system: Found, split: str, metric: str) -> str:
    return _ARROWS.get(system["paired"]["tests"][split][metric]["verdict"], "") if system["paired"] else ""


def latex(study: Study) -> str:
    """Write a `table` for booktabs: each system's size, its score on every test set, and its speed."""
    systems, names, tests = study["systems"], main_metrics(study), study["tests"]
    columns = [
        ["System", *(_escaped(label(system)) for system in systems.values())],
        ["Params (M)", *_cost_column(study, "parameters", 2, 1e6)],
    ]
    for metric in names:
        for split, test in tests.items():
            cells = zip(_score_column(study, split, metric, r"\,$\pm$\,"), systems.values(), strict=True)
            marked = ((cell or "--") + _arrow(system, split, metric) for cell, system in cells)
            columns.append([_escaped(test["name"]), *marked])
    columns.append(["Lines/s", *_cost_column(study, "lines_per_second", 0)])
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))

    spans = (rf"\multicolumn{{{len(tests)}}}{{c}}{{{metric_name(study, name)}}}" for name in names)
    starts = range(3, len(columns), len(tests))
    rules = " ".join(rf"\cmidrule(lr){{{start}-{start + len(tests) - 1}}}" for start in starts)
    caption, arrows = f"{describe(study)} Decoding is timed on the {study['device']}.", {}
    for system in systems.values():
        if any(_arrow(system, split, metric) for split in tests for metric in names):
            arrows[system["label"]] = systems[system["against"]]["label"]
    if arrows:
        pairs = "; ".join(f"{ours} against {theirs}" for ours, theirs in arrows.items())
        caption += f" Arrows mark differences that are significant over both lines and seeds ({pairs})."
    lines = [
        r"% This table needs \usepackage{booktabs}.",
        r"\begin{table*}",
        r"\centering\small",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        r"\toprule",
        rf" & & {' & '.join(spans)} & \\ {rules}",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{_escaped(caption)}}}",
        r"\label{tab:study}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
