"""The directions of a multilingual or an imported model, and the symbols by which it is told one of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fairseq_ext.text.languages import best_match, language_tag, macrolanguage
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.errors import UserError, shortened

Pair = tuple[str, str]  # a source and a target language
LANGUAGE_TAG = "__{}__"  # fairseq's spelling
_MOST_LISTED = 30
_FLAGS = {"-s": "from", "-t": "into"}


def parse_pairs(names: Sequence[str] | str) -> list[Pair]:
    """Read pairs such as `en-de`, from a list or from fairseq's `en-de,en-fr`."""
    pairs = []
    for name in (names if isinstance(names, str) else ",".join(names)).split(","):
        source, _, target = name.partition("-")
        if not (source and target) or "-" in target:
            raise UserError(f"{name!r} is not a pair of languages; write it as in en-de or en-zh_CN")
        pairs.append((source, target))
    return pairs


def languages_of(pairs: Iterable[Pair]) -> list[str]:
    return list(dict.fromkeys(language for pair in pairs for language in pair))


def listed(pairs: Sequence[Pair]) -> str:
    return shortened(["-".join(pair) for pair in pairs], _MOST_LISTED)


def fitting_pairs(pairs: Sequence[Pair], source: str | None, target: str | None, model: object) -> list[Pair]:
    """Return the model's pairs that have the languages asked for. Another code of a language will do."""
    found = list(pairs)
    for side, wanted in enumerate((source, target)):
        if wanted is not None:
            offered = list(dict.fromkeys(pair[side] for pair in found))
            language = wanted if wanted in offered else best_match(wanted, offered)
            found = [pair for pair in found if pair[side] == language]
    if not found:
        asked = " ".join(f"{word} {code}" for word, code in (("from", source), ("into", target)) if code)
        raise UserError(f"{model} does not translate {asked}; give the -s and -t of {listed(pairs)}")
    return found


def choose_pair(pairs: Sequence[Pair], source: str | None, target: str | None, model: object) -> Pair:
    """Return the one pair that is meant. A language may be left out where it leaves no choice."""
    first, *others = fitting_pairs(pairs, source, target, model)
    if others:
        raise UserError(f"{model} translates {listed(pairs)}; choose one with -s and -t")
    return first


@dataclass(frozen=True)
class Directions:
    """What a multilingual model translates, and how a direction is put to it.

    A prefix is a row of symbols with spaces between them, in which `{source}` and `{target}` stand for the
    languages, as in `__{target}__`. One starts every source, and the other every translation.
    """

    pairs: Sequence[Pair]
    languages: Sequence[str]  # all that have a tag, in the order of the tags
    tags: Sequence[str]  # These follow the dictionary's symbols, unless it has them already.
    source_prefix: str = ""
    target_prefix: str = ""
    tokenizers: Mapping[str, str] = field(default_factory=dict)  # by language

    def with_tags(self, symbols: Sequence[str]) -> list[str]:
        """Return a dictionary's symbols as the model has them."""
        known = set(symbols)
        return [*symbols, *(tag for tag in self.tags if tag not in known)]

    def codecs(self, shared: Sequence[Codec], pair: Pair) -> tuple[Codec, Codec]:
        """Make one direction's codecs from those that all sources, and all targets, share."""
        source, target = (
            replace(
                codec,
                language=language,
                symbols=self.with_tags(codec.symbols),
                tokenizer=self.tokenizers.get(language) or codec.for_language(language).tokenizer,
                language_tags=tuple(self.tags),
                prefix=tuple(prefix.format(source=pair[0], target=pair[1]).split()),
            )
            for codec, language, prefix in zip(
                shared, pair, (self.source_prefix, self.target_prefix), strict=True
            )
        )
        return source, target


def _code_among(wanted: str, offered: Sequence[str], flag: str, model: object) -> str:
    """Return a model's own code for a language. A model that names no languages takes any."""
    if not offered or wanted in offered:
        return wanted
    best = best_match(wanted, offered)
    if best and [*map(language_tag, offered)].count(language_tag(best)) == 1:
        return best
    near = [code for code in offered if macrolanguage(code) == macrolanguage(wanted)]
    if len(near) == 1 and wanted == macrolanguage(wanted):  # as `ps` is for pbt_Arab, and `ko` for kor_Hang
        return near[0]
    if near:
        raise UserError(
            f"{flag} {wanted} is none of the model's codes; give {flag} {' or '.join(near)} if you mean that"
        )
    raise UserError(
        f"{model} does not translate {_FLAGS[flag]} {wanted}; give {flag} one of {', '.join(offered)}"
    )


@dataclass(frozen=True)
class Prompts:
    """What an imported model translates, and the symbols that ask for each direction.

    It has either `tasks`, as T5 has, or every pair of `sources` and `targets`, with prefixes as in `Directions`.
    """

    sources: Sequence[str] = ()  # the model's own codes; none if it does not say
    targets: Sequence[str] = ()
    source_prefix: str = ""
    target_prefix: str = ""
    tasks: Sequence[tuple[str, str, str]] = ()  # a source language, a target language and the source's prefix

    def _offered(self, source: str | None = None) -> tuple[Sequence[str], Sequence[str]]:
        """Return the source languages, and the target languages of one of them or of all."""
        if not self.tasks:
            return self.sources, self.targets
        targets = (task[1] for task in self.tasks if source in (None, task[0]))
        return list(dict.fromkeys(task[0] for task in self.tasks)), list(dict.fromkeys(targets))

    def completed(self, source: str | None, target: str | None, model: object) -> Pair:
        """Return the pair in which a language that was left out is the only one that the model has."""
        found = []
        for code, offered, flag in zip((source, target), self._offered(), _FLAGS, strict=True):
            if not code and len(offered) != 1:
                choices = f"one of {', '.join(offered)}" if offered else f"its language, as in {flag} en"
                raise UserError(f"{model} needs a direction; give {flag} {choices}")
            found.append(code or offered[0])
        return found[0], found[1]

    def codes(self, pair: Pair, model: object) -> Pair:
        """Return the model's own codes for a pair of languages."""
        source = _code_among(pair[0], self._offered()[0], "-s", model)
        target = _code_among(pair[1], self._offered(source)[1], "-t", model)
        if source == target:
            raise UserError(f"both languages are {source}; give -s and -t two different ones")
        return source, target

    def pairs(self, default: Pair, source: str | None, target: str | None, model: object) -> list[Pair]:
        """Return the pairs that have the languages asked for. Those of `default` keep its spelling, and it is first."""
        if source and target:
            return [(source, target)]
        codes = self.codes(default, model)
        sources, targets = (
            [_code_among(given, offered, flag, model)] if given else offered or [code]
            for given, offered, code, flag in zip(
                (source, target), self._offered(), codes, _FLAGS, strict=True
            )
        )
        tasks, spelt = {task[:2] for task in self.tasks}, dict(zip(codes, default, strict=True))
        found = [(a, b) for a in sources for b in targets if a != b and (not tasks or (a, b) in tasks)]
        return [(spelt.get(a, a), spelt.get(b, b)) for a, b in sorted(found, key=codes.__ne__)]

    def codecs(
        self, default: Sequence[Codec], source: str | None, target: str | None, model: object
    ) -> tuple[Codec, Codec]:
        """Make one direction's codecs, which name the languages as given. One left out is the default's."""
        pair = source or default[0].language, target or default[1].language
        source, target = codes = self.codes(pair, model)
        prefixes = [
            each.format(source=source, target=target) for each in (self.source_prefix, self.target_prefix)
        ]
        prefixes[0] = next((task[2] for task in self.tasks if task[:2] == codes), prefixes[0])
        first, second = (
            codec.with_prefix(language.replace("-", "_"), prefix.split())
            for codec, language, prefix in zip(default, pair, prefixes, strict=True)
        )
        return first, second
