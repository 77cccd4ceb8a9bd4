"""Finding the spans and marks of a line."""

import re
from collections.abc import Iterable, Iterator

import regex

from fairseq_ext.text.cleaning import UNSPACED
from fairseq_ext.text.protected.messages import MESSAGE
from fairseq_ext.text.spans import SLOT, Span

_LETTER = r"[\p{Latin}\p{Cyrillic}\p{Greek}0-9_]"
_IN_NAME = rf"(?:{_LETTER}|-)"
_IN_URL = rf"""[^\s<>"()“”«»{UNSPACED}\u3000-\u303f\uff00-\uffef\p{{Extended_Pictographic}}]"""
_REST_OF_URL = rf"(?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.,;:!?'’\]…])"
_TAG_NAME = r"</?[A-Za-z][\w:.-]*+"
_INDEX = r"(?:<\w++>){1,2}[\d+−,*†]{1,8}+(?:</\w++>){1,2}"  # a subscript or superscript
_LINK_TARGET = r"\](?:\((?:[^()]|\([^()]{0,200}+\)){1,2000}+\)|\[[A-Za-z][\w\ -]{0,100}+\])"

# Each is a verbose pattern. Where two match at one place, the first wins.
_MARKS = {
    "footnote": rf"(?<={_LETTER}|[.,;!?)”]){_INDEX}|\[\^?\d{{1,3}}\](?!\()",
    "tag": rf"""{_TAG_NAME}(?:\s++[\w:.@-]++\s*=\s*(?:"[^"]{{0,2000}}+"|'[^']{{0,2000}}+'|[^\s<>]++))*+\s*/?>""",
    # `a<b and c>d` is no tag, although `<b and c>` is well formed.
    "tag with bare attributes": rf"""(?:(?<!\w)|(?=<[^<>=]{{1,200}}=["']))
        {_TAG_NAME}\s(?:"[^"]{{0,2000}}+"|[^<>]){{0,2000}}+(?<!\s)>""",
    "numbered tag, comment": r"</?\d+/?>|<!--.{0,2000}?-->",
    "emoji": r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[\#*0-9]\ufe0f?\u20e3)\X",
    "template statement": r"\{%[^{}]{1,200}%\}|<%(?!=)[^<>]{1,200}%>",
    "escaped line break": r"(?:\\[nrt]){1,20}+(?![a-z\\])|%n(?![\ \w])",
    "Markdown emphasis": r"""(?<![\w*])(?:\*{2,3}(?=[^\s*])|\*(?=\w)|~~(?=\w)|_(?=[^\W_][^_]{0,200}+_\b))
        |(?<=[^\s*])(?:\*{2,3}|~~|(?<=\B\*\w[^*]{0,200})\*|(?<=\b_[^_]{1,200})_)(?![\w*])""",
    "Markdown link": rf"!?\[(?=(?:[^\[\]]|\[[^\[\]]{{0,200}}+\]){{0,300}}+{_LINK_TARGET})|{_LINK_TARGET}",
}
_SPANS = {
    "URL": rf"(?:(?<![a-z])[a-z][a-z0-9+]{{1,10}}://|(?<!{_LETTER})www\.){_REST_OF_URL}",
    "e-mail address": rf"(?<!{_LETTER}|[.+-])(?:{_LETTER}|[.+-])++@{_IN_NAME}++(?:\.{_IN_NAME}++)+",
    "path": rf"""(?<![^\s("'“„«])(?:(?:~|\.\.?|/{_IN_NAME}++)/|[A-Za-z]:\\|\\\\)
        (?:[\w.-]++(?:\ [A-Z(][\w()]*+){{0,3}}\\)*{_REST_OF_URL}""",  # A Windows folder may have spaces.
    "H₂O and m² with tags": rf"(?<![\w'’])(?:[A-Za-z\d]{{1,2}}{_INDEX}){{1,9}}[A-Z]{{0,2}}",
    # The lengths keep out abbreviations, such as e.g., t.ex., bl.a. and EE.UU., and dates, such as 17.mai.
    "domain, file name": rf"""(?<!{_IN_NAME}[./\\]?|\.)(?:{_IN_NAME}++[./\\])*{_IN_NAME}++\.
        (?:(?<=\w\w\.)(?<!\b\d\d\.)[a-z][a-z0-9]++|(?<=\w{{3}}\.)(?:[chm]|7z|[A-Z]{{2,4}}+(?<=[A-Z0-9]\.\w+))
           |com|org|net|txt)
        (?!{_LETTER})(?:\(\)|(?::\d+)?/{_REST_OF_URL}|:\d+)?""",
    "hidden file, extension": r"(?<!\S)\*?\.[a-z][\w-]++",
    "code in Markdown": r"`[^`]{1,200}`(?<!\s`)(?![a-z])",
    "ICU message": MESSAGE,
    "braces": r"""\{\{\{?[^{}]{1,100}\}\}\}?|[$%\#]?\{(?:[^{}\s]{0,100}|\s?\$?[\w.-]{1,100}\s?)\}
        |\{\s*[\w.]{1,100}\s*(?:,\s*(?:number|date|time|duration|ordinal|spellout|choice)\b|:)[^{}]{0,100}\}""",
    "%NAME%": r"(?<!\d)%[A-Za-z_]\w{1,100}%(?![sd])",
    "printf": r"""(?<!\d)%(?:\(\w+\)|<\w+>|\d+\$|\[\d+\])?[-+\#']?(?:\d*|\*)(?:\.(?:\d+|\*))?
        (?:hh?|ll?|[zjt])?[sdifuxXcegopqrvwSD@](?![a-z])|%\#@\w+@""",
    "Qt, Windows": r"(?<!\d)%L?[1-9n]\d?(?:![a-z]+!)?(?![.,]?\d)",
    "variable": r"(?<![\w$])\$(?:t?\([\w.:]{1,100}\)|[A-Za-z_]\w*+\$?)|(?<![^\s(\"']):[a-z_]{2,}+\b(?!:)",
    "ERB, double brackets": r"<%=[^<>]{1,200}%>|\[\[[\w.]{1,100}\]\]",
    "entity": r"&(?:[A-Za-z]{2,10}|\#\d{1,7}|\#x[0-9A-Fa-f]{1,6});",
    "identifier, handle, flag": rf"""(?<![A-Za-z0-9_])(?:_++[A-Za-z0-9]++__|_*+[A-Za-z0-9]++(?:_++[A-Za-z0-9]++)++)
        |(?<![^\s(])(?:(?:[@\#]|--)[A-Za-z]|\#\d){_IN_NAME}++""",
    "element of an array": r"(?<![\w'’])[A-Za-z]\[\w{1,9}\]",
    "slot": SLOT,
}
_PATTERN = regex.compile(
    "(?P<mark>{})|{}".format(*("|".join(each.values()) for each in (_MARKS, _SPANS))), regex.VERBOSE
)
_MAY_MATCH = re.compile(r"[<{%@$&#*_`/\\\[~]|--|[.:]\w|[^\x00-\xa8\xaa-\xad\xaf-\u2000]")
_COUNT = re.compile(  # a placeholder whose type or name says that it is a number
    r"%.*[difu]|%L?n|\{#\}|.{1,40}, number\b.*"
    r"|.[^,@/]{0,40}?(?:count|num|total|amount|size|year|\b(?:n|line)\b)[^{]*",
    re.IGNORECASE,
)
_BEFORE_PLURAL = re.compile(r"(?<=\w )(?:%\d+|\{\d+\}) [a-z]{3,}s\b")  # as in "has %2 books"
_PERCENTAGE = re.compile(r"%\d+")  # in Turkish and Basque
_NEAR = 4  # characters beside a span


def built_in(line: str, language: str) -> Iterator[Span]:
    """Yield the spans and marks that need no pattern from the user."""
    for match in _PATTERN.finditer(line) if _MAY_MATCH.search(line) else ():
        text, (start, end) = match[0], match.span()
        if not (language in ("tr", "eu") and _PERCENTAGE.fullmatch(text)):
            is_count = _BEFORE_PLURAL.match(line, start) or (text[0] in "{%$:" and _COUNT.fullmatch(text))
            yield Span(start, end, text, "mark" if match["mark"] else "number" if is_count else "word")


def set_apart(text: str, before: str, after: str) -> str:
    """Add a space where a span would run into what stands beside it, as a URL would into a genitive's s."""

    def grows(line: str) -> bool:
        return any(text in match[0] != text for match in _PATTERN.finditer(line))

    if not _PATTERN.fullmatch(text):
        return text
    return " " * grows(before[-_NEAR:] + text) + text + " " * grows(text + after[:_NEAR])


def merged(line: str, spans: Iterable[Span]) -> list[Span]:
    """Sort spans. One inside another is dropped, and overlapping ones are joined. Of equal ones the first stays."""
    found: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not found or span.start >= found[-1].end:
            found.append(span)
        elif span.end > found[-1].end:
            found[-1] = Span(found[-1].start, span.end, line[found[-1].start : span.end])
    return found
