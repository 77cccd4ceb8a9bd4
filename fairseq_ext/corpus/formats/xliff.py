"""The units of XLIFF 1.2 and 2, which translation tools exchange."""

from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fairseq_ext.corpus.formats import Languages, Row, in_document
from fairseq_ext.corpus.formats.headers import in_order
from fairseq_ext.corpus.formats.inline_codes import text_without_codes
from fairseq_ext.text.languages import same_language

UNITS = ("{*}trans-unit", "{*}unit")
_UNTRANSLATED = ("new", "needs-translation")  # In these states a target is at most a copy of its source.


def unit_pairs(unit: etree._Element, languages: Languages, path: Path) -> Iterator[Row]:
    """Yield a unit's segments in the order of `languages`. An untranslated one has an empty side."""
    if _inherited(unit, "translate") == "no":
        return
    stated = [_inherited(unit, "source-language", "srcLang"), _inherited(unit, "target-language", "trgLang")]
    if stated[0] and not stated[1]:  # XLIFF 1.2 need not name the target's language.
        stated[1] = languages[0] if same_language(stated[0], languages[1]) else languages[1]
    for segment in _segments(unit):
        pair = tuple("" if side is None else text_without_codes(side) for side in segment)
        yield in_document(
            in_order(pair, stated, languages, path, unit.sourceline), _inherited(unit, "original")
        )


def _segments(unit: etree._Element) -> list[tuple[etree._Element | None, etree._Element | None]]:
    """Return the source and target of each segment. XLIFF 1.2 marks segments, if at all, inside the unit's text."""
    if segments := unit.findall("{*}segment"):
        return [(segment.find("{*}source"), segment.find("{*}target")) for segment in segments]
    target = unit.find("{*}target")
    if target is None or target.get("state") in _UNTRANSLATED:
        return [(unit.find("{*}source"), None)]
    sources, targets = (
        {mark.get("mid"): mark for mark in unit.iterfind(f"{{*}}{side}//{{*}}mrk[@mtype='seg']")}
        for side in ("seg-source", "target")
    )
    if sources and targets:
        return [(source, targets.get(id_)) for id_, source in sources.items()]
    return [(unit.find("{*}source"), target)]


def _inherited(element: etree._Element, *names: str) -> str:
    """Return the value of one of these attributes on the element or its nearest ancestor."""
    values = (holder.get(name) for holder in (element, *element.iterancestors()) for name in names)
    return next(filter(None, values), "")
