"""Well-formed XML that holds both sides: TMX, XLIFF, and the test sets of WMT since 2021."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from lxml import etree

from fairseq_ext.corpus.formats import Languages, Row, in_document
from fairseq_ext.corpus.formats.inline_codes import text_without_codes
from fairseq_ext.corpus.formats.xliff import UNITS, unit_pairs
from fairseq_ext.text.languages import matching
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import one_line, reading

log = logging.getLogger(__name__)

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# The types of property in which TMX writers name a document, such as x-document, file and Txt::Doc. No.
_DOCUMENT_PROPERTY = re.compile(r"(.*[-_:])?(doc(ument)?|file)[-_. ]*(id|name|no\.?)?", re.I)

Element: TypeAlias = etree._Element


def read_xml(path: Path, languages: Languages) -> Iterator[Row]:
    """Yield the rows that are translated. The content tells the format, since TMX is often saved as .xml."""
    seen: set[str] = set()
    documents = []
    pairs, untranslated = 0, 0
    for element in _elements(path):
        rows: Iterable[Row] = ()
        match etree.QName(element).localname:
            case "doc":
                seen.update(map(_language, element.iterchildren("{*}src", "{*}ref")))
                documents.append(_document(element, languages, path))
            case "tu":
                variants = element.findall("{*}tuv")
                seen.update(map(_language, variants))
                sides = [_in_language(variants, *pair, path) for pair in (languages, languages[::-1])]
                pair = tuple(" ".join(_segments(side[0]).values()) if side else "" for side in sides)
                rows = [in_document(pair, _unit_document(element))]
            case _:
                rows = unit_pairs(element, languages, path)
        for row in rows:
            if all(row):
                pairs += 1
                yield row
            elif any(row):
                untranslated += 1
    translated = [(source, references) for source, references in documents if source and references]
    if not (seen or pairs) and untranslated:
        raise UserError(f"{path} has no translated unit; give the file that holds the translations")
    if not (seen or pairs):
        raise UserError(
            f"{path} does not hold both sides as TMX, XLIFF or WMT's XML; give SOURCE,REFERENCE or their prefix"
        )
    if not (pairs or translated):
        raise UserError(
            f"{path} has no {'-'.join(languages)} pairs; -s and -t must be among {', '.join(sorted(seen))}"
        )
    if untranslated:
        log.warning(f"warning: {path}: left out {untranslated:,} units that lack {' or '.join(languages)}")
    if left_out := len(documents) - len(translated):
        log.info(f"{path}: left out {left_out} documents that have no {'-'.join(languages)} translation")
    yield from _wmt_rows(translated, path)


def _elements(path: Path) -> Iterator[Element]:
    """Yield translation units and documents, and free each once read. No other file or address is opened."""
    with reading(path) as stream:
        try:
            for _, element in etree.iterparse(
                stream, tag=("{*}tu", "{*}doc", *UNITS), resolve_entities="internal", no_network=True
            ):
                yield element
                element.clear()
                while element.getprevious() is not None and element.getparent() is not None:
                    del element.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise UserError(
                f"{path} is not well-formed XML ({one_line(error.msg)}); fix it or fetch it again"
            ) from None


def _language(element: Element) -> str:
    return (element.get(_XML_LANG) or element.get("lang") or "").lower().replace("-", "_")


def _unit_document(unit: Element) -> str:
    """Name a TMX unit's document by a property, or else by an id such as `report:17`."""
    named = (each.text for each in unit.iter("{*}prop") if _DOCUMENT_PROPERTY.fullmatch(each.get("type", "")))
    return next(named, None) or unit.get("tuid", "").rpartition(":")[0]


def _in_language(elements: Sequence[Element], code: str, other: str, path: Path) -> list[Element]:
    found = [elements[n] for n in matching(list(map(_language, elements)), code, other)]
    if len(tags := sorted(set(map(_language, found)))) > 1:
        raise UserError(
            f"{path} has {' and '.join(tags)}; give one of them as the language instead of {code}"
        )
    return found


def _segments(element: Element) -> dict[str, str]:
    return {
        seg.get("id", str(n)): text_without_codes(seg)
        for n, seg in enumerate(element.findall(".//{*}seg"), 1)
    }


Document = tuple[dict[str, str], dict[str, dict[str, str]]]  # source by segment; references by translator


def _document(element: Element, languages: Languages, path: Path) -> Document:
    sources = _in_language(element.findall("{*}src"), *languages, path)
    references = _in_language(element.findall("{*}ref"), languages[1], languages[0], path)
    by_translator = {ref.get("translator", str(n)): _segments(ref) for n, ref in enumerate(references)}
    return _segments(sources[0]) if sources else {}, {name: by for name, by in by_translator.items() if by}


def _wmt_rows(documents: list[Document], path: Path) -> Iterator[Row]:
    """Yield each source with a reference for every translator who did all documents, or else with its first."""
    everyone = sorted({name for _, references in documents for name in references})
    translators = [name for name in everyone if all(name in references for _, references in documents)]
    if translators and (partial := [name for name in everyone if name not in translators]):
        log.info(f"{path}: left out reference {', '.join(partial)}, which covers only some documents")
    for number, (source, references) in enumerate(documents):
        chosen = [references[name] for name in translators or [min(references)]]
        for id_, text in source.items():
            yield in_document(
                (text, *(reference.get(id_, "") for reference in chosen)), f"{path.name} {number}"
            )
