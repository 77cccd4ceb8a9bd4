"""HTML and SVG as a tree, so that no text reaches a page unescaped."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from matplotlib.figure import Figure

# In a figure, these colours stand for the variables of page.css, which change in dark mode.
INK, SOFT, LINE, BAR = "#1d2430", "#596273", "#dde1e8", "#9aa6b8"
_VARIABLES = {INK: "--ink", SOFT: "--soft", LINE: "--line", BAR: "--bar"}
STYLE: list[Any] = [
    "default",  # whatever the user's matplotlibrc says
    {"svg.fonttype": "none", "svg.hashsalt": "inspect", "text.parse_math": False, "path.simplify": False},
    {"font.family": "DejaVu Sans", "font.size": 12, "text.color": SOFT, "axes.edgecolor": BAR},
    {"axes.spines.top": False, "axes.spines.right": False},
    *({f"{t}.color": SOFT, f"{t}.labelsize": 10, f"{t}.major.size": 0} for t in ("xtick", "ytick")),
]


def tag(name: str, *children: Element | str, **attributes: object) -> Element:
    """In an attribute's name, an underscore stands for a dash, and `class_` for class."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(
            key.rstrip("_").replace("_", "-"), f"{value:.5g}" if isinstance(value, float) else str(value)
        )
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def svg(width: float, height: float, about: str, *children: Element) -> Element:
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", *children, viewBox=box, width=width, role="img", aria_label=about)


def label(text: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, dy=".35em", **attributes)


def box(x: float, y: float, width: float, height: float, hint: str, **attributes: object) -> Element:
    return tag("rect", tag("title", hint), x=x, y=y, width=width, height=height, **attributes)


def inline(figure: Figure, about: str, hints: Sequence[str]) -> Element:
    """A figure as part of a page. The shapes of its artist with the gid `marks` show `hints` on hover."""
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure.savefig(text, format="svg", transparent=True)
    root = fromstring(text.getvalue())
    for element in root.iter():
        element.tag, element.tail = element.tag.rpartition("}")[2], None  # HTML has no namespaces
        element.attrib = {key.rpartition("}")[2]: _tidy(value) for key, value in element.items()}
    group = ".//g[@id='marks']"
    marks = root.findall(f"{group}/path") or root.findall(f"{group}//use")
    for mark, hint in zip(marks, hints, strict=True):
        mark.append(tag("title", hint))
    # Without the metadata, which holds a date, and a style sheet that would apply to the whole page.
    return svg(*figure.bbox.size, about, *root.findall("g"), *root.findall("defs[clipPath]"))


def _tidy(value: str) -> str:
    value = re.sub(r"(\.\d{3})\d+", r"\1", " ".join(value.split()))
    return re.sub(r"#\w{6}\b", lambda m: f"var({_VARIABLES[m[0]]})" if m[0] in _VARIABLES else m[0], value)


def separate_ids(page: Element) -> None:
    """Matplotlib uses the same ids in every figure, so each gets the number of its figure."""
    for number, chart in enumerate(page.iter("svg")):
        for element in chart.iter():
            for key in {"id", "href", "clip-path"} & element.attrib.keys():
                element.set(key, re.sub(r"^(url\(#|#)?", rf"\g<0>c{number}-", element.attrib[key]))
