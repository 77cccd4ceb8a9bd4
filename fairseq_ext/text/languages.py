"""Language codes and names, from langcodes, for tokenisers, scoring, the server and the labels in a corpus."""

import re
from collections.abc import Sequence
from functools import lru_cache

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

# Corpora, Moses and LibreTranslate use these spellings, which no standard has.
_ALIASES = {"cn": "zh", "cz": "cs", "jp": "ja", "tetum": "tdt", "pb": "pt-br", "zt": "zh-hant"}
_PLACEHOLDERS = ("src", "tgt", "trg")  # These are ISO 639-3 codes, but nobody means them as such.
_UNRELATED = 3  # the greatest distance between two labels


def without_region(code: str) -> str:
    """Return `zh` for zh, zh_CN or ZH-Hans."""
    return re.split("[-_]", code.lower())[0]


def _find(name: str) -> langcodes.Language:
    """Look up a language's exact name. `find` alone takes any word that starts with one, such as `Germany`."""
    from language_data.names import TRIES, normalize_name

    language = langcodes.find(name)
    if normalize_name(name) not in TRIES["und/name_to_language"] and name != language.display_name().lower():
        raise LookupError(name)
    return language


@lru_cache(maxsize=1024)
def _parse(label: str) -> tuple[str, tuple[str, ...], bool]:
    """Return a label's shortest language code, its script and region, and whether the language is known."""
    name, *subtags = re.split("[-_]", label.strip().lower())
    name, *subtags = _ALIASES.get(name, name).split("-") + subtags
    try:
        language = langcodes.get(name) if len(name) <= 3 and name.isascii() else _find(name)
    except (LookupError, ValueError):
        return name, tuple(subtags), False
    if name in _PLACEHOLDERS or not language.language or not language.is_valid():
        return name, tuple(subtags), False
    code = str(language.prefer_macrolanguage().language)
    return "tl" if code == "fil" else code, tuple(subtags), True  # Only CLDR has given up `tl` for `fil`.


def base_language(label: str) -> str:
    """Return the code that Moses and sacreBLEU expect: `zh-CN`, `zho_Hans`, `yue` and `Chinese` are all `zh`."""
    code, _, known = _parse(label)
    wider = MACROLANGUAGES.get(code, "")
    return wider if known and len(wider) == 2 < len(code) else code


def language_tag(label: str) -> str:
    """Return the BCP 47 tag, as LibreTranslate spells it: `de` for deu_Latn, `pt-BR` for pt_br, `zh-Hans` for zh.

    A label that names no language, such as `src`, is returned as it is.
    """
    code, subtags, known = _parse(label)
    tag = "-".join([code, *subtags])
    if not (known and langcodes.tag_is_valid(tag)):
        return label
    language = langcodes.get(tag, normalize=False)
    return f"zh-{language.maximize().script}" if code == "zh" else str(language.simplify_script())


def language_name(label: str) -> str:
    """Return the English name, such as `Portuguese (Brazil)`, or the label itself if it names no language."""
    tag = language_tag(label)
    return langcodes.get(tag).display_name() if _parse(label)[2] and langcodes.tag_is_valid(tag) else label


def same_language(a: str, b: str) -> bool:
    return base_language(a) == base_language(b)


def macrolanguage(label: str) -> str:
    """Return the widest code of a language: `no` for nb and nno_Latn, `de` for deu_Latn."""
    return MACROLANGUAGES.get(code := base_language(label), code)


def is_major_language(label: str) -> bool:
    """Tell whether this is the code or name of a language that has a two-letter code."""
    return _parse(label)[2] and len(base_language(label)) == 2


def matching(labels: Sequence[str], language: str, other: str) -> list[int]:
    """Return the positions of the labels that best name `language`, which is paired with `other`.

    The same spelling is best, then another code or name (`eng`, `English`), then a label with more or less
    detail: `en` takes en-US and `en_US` takes en, unless that label fits `other` too.
    """

    def distance(label: str, wanted: str) -> int:
        if label.lower().replace("-", "_") == wanted.lower():
            return 0
        (code, subtags, _), (wanted_code, wanted_subtags, _) = _parse(label), _parse(wanted)
        extra, missing = {*subtags} - {*wanted_subtags}, {*wanted_subtags} - {*subtags}
        return _UNRELATED if code != wanted_code or (extra and missing) else 1 + bool(extra or missing)

    found = {
        n: near
        for n, label in enumerate(labels)
        if (near := distance(label, language)) < distance(label, other)
    }
    return [n for n, near in found.items() if near == min(found.values())]


def best_match(wanted: str, offered: Sequence[str]) -> str | None:
    """Return the offered label that serves a reader of `wanted` best, or None if none does.

    Another region will do, so `pt-BR` takes `pt`. Another script will not, so `zh` does not take `zh_TW`.
    """
    tag, distances = language_tag(wanted), {}
    for label in offered:
        other = language_tag(label)
        if tag.lower() == other.lower():
            distances[label] = -2 if wanted.lower() == label.lower() else -1
        elif _parse(wanted)[0] == _parse(label)[0] and all(map(langcodes.tag_is_valid, (tag, other))):
            scripts = {langcodes.get(each).maximize().script for each in (tag, other)}
            if len(scripts) == 1:
                distances[label] = langcodes.tag_distance(tag, other)
    return min(distances, key=distances.__getitem__, default=None)
