"""A request's text as lines to translate, and the way back from their translations."""

import html
import re
from collections.abc import Callable, Iterator
from html.parser import HTMLParser
from typing import Protocol

_INLINE = re.compile(
    "a|abbr|b|bdi|big|cite|del|dfn|em|font|i|img|ins|mark|q|s|small|span|strong|sub|sup|time|u|wbr"
)
_UNTRANSLATED = ("script", "style", "pre", "code", "textarea")
_STAND_IN = re.compile(r"&lt;/?g(\d+)/?&gt;|\{g(\d+)\}")


class Document(Protocol):
    lines: list[str]

    def rebuilt(self, translations: Iterator[str]) -> str:
        """Takes one translation for each of `lines`."""


def _spaced_like(text: str, translation: str) -> str:
    return (
        text[: len(text) - len(text.lstrip())] + translation + text[len(text.rstrip()) :]
        if text.strip()
        else text
    )


class Text:
    """Line breaks and indentation stay."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")

    def rebuilt(self, translations: Iterator[str]) -> str:
        return "\n".join(_spaced_like(line, next(translations)) for line in self.lines)


class Html(HTMLParser):
    """A line is the text between two block tags. Only the request's own tags come out as tags."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.lines, self.before = [""], [""]  # each line, and the markup before it
        self.inline: list[str] = []  # tags, which a line holds as <g0> or </g1>, and code, as {g2}
        self.skipping = ""  # the element whose content is copied
        self.feed(text)
        self.close()

    def _block(self, markup: str) -> None:
        if self.skipping == "code":
            self.inline[-1] += markup
            return
        self.before.append(markup)
        self.lines.append("")

    def _tag(self, name: str, markup: str, stand_in: str) -> None:
        if self.skipping or not _INLINE.fullmatch(name):
            self._block(markup)
        else:
            self.lines[-1] += stand_in.format(len(self.inline))
            self.inline.append(markup)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "code" and not self.skipping:  # it is a word of its sentence
            self.lines[-1] += f"{{g{len(self.inline)}}}"
            self.inline.append("")
        self.skipping = self.skipping or (tag if tag in _UNTRANSLATED else "")
        self._tag(tag, self.get_starttag_text() or "", "<g{}/>" if tag in ("img", "wbr") else "<g{}>")

    def handle_startendtag(self, tag: str, attrs: object) -> None:
        self._tag(tag, self.get_starttag_text() or "", "<g{}/>")

    def handle_endtag(self, tag: str) -> None:
        self._tag(tag, f"</{tag}>", "</g{}>")
        self.skipping = "" if tag == self.skipping else self.skipping

    def handle_data(self, data: str) -> None:
        if self.skipping:
            self._block(data if self.skipping in ("script", "style") else html.escape(data, quote=False))
        else:
            self.lines[-1] += data

    def handle_comment(self, data: str) -> None:
        self._block(f"<!--{data}-->")

    def handle_decl(self, decl: str) -> None:
        self._block(f"<!{decl}>")

    def rebuilt(self, translations: Iterator[str]) -> str:
        tags = {str(index): tag for index, tag in enumerate(self.inline)}
        parts = []
        for markup, line in zip(self.before, self.lines, strict=True):
            escaped = html.escape(_spaced_like(line, next(translations)), quote=False)
            parts += [markup, _STAND_IN.sub(lambda match: tags.pop(match[1] or match[2], match[0]), escaped)]
        return "".join(parts)


FORMATS: dict[str, Callable[[str], Document]] = {"text": Text, "html": Html}
