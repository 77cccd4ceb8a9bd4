"""Language codes."""

import re

# Other names of the languages that sacreBLEU or Moses treat specially, by the name that those expect.
_SPELLINGS = {
    "zh": "zho chi cmn yue chinese",
    "ja": "jpn japanese",
    "ko": "kor korean",
    "en": "eng english",
    "de": "deu ger german",
    "fr": "fra fre french",
    "it": "ita italian",
    "es": "spa spanish",
    "cs": "ces cze czech",
    "ro": "ron rum romanian",
}


_CODES = {name: code for code, names in _SPELLINGS.items() for name in names.split()}


def without_region(code: str) -> str:
    """`zh` for zh, zh_CN or ZH-Hans."""
    return re.split("[-_]", code.lower())[0]


def base_language(language: str) -> str:
    """The code without region or script: `zh-CN`, `zho_Hans` and `ZH` are all `zh`."""
    name = re.split("[-_]", language.strip().lower())[0]
    return _CODES.get(name, name)
