"""Placeholders, names of things, markers and tags come out as they went in."""

import math
import random
import sys

import pytest

from fairseq_ext.text.protected.patterns import built_in
from fairseq_ext.text.spans import SLOT
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.errors import UserError

UNSPACED = r"""
    example.org sub.example.co.uk/a?b=1 x.com localhost.local:8080 s3://bucket/key config.yaml README.md
    SETUP.EXE main.c Übung.pdf archive.tar.gz src/main.py .gitignore *.txt /etc/hosts ~/.bashrc C:\Users\ann
    os.getcwd() %1 %L2 %1!s! %s %05.2f %lld %zu %1$s %(name)s %<name>s %{name} %@ %#@files@ %v %NAME% {0}
    {0:N2} {} {name!r} {{name}} {{{raw}}} ${name} #{name} $name $NAME$ $(VAR) $t(key) :name [[name]] &nbsp;
    @ann #topic --verbose max_length __init__ `x` a[0] #123 H<sub>2</sub>O 10<sup>3</sup>
"""
SPANS = [
    *UNSPACED.split(),
    "{ $name }",
    "{n, number, integer}",
    "{day, date, short}",
    "<%= name %>",
    "`ls -l`",
    r"C:\Program Files (x86)\App\data",
]
PROSE = [
    "Well, e.g. this, i.e. that, at 5 p.m. in the U.S. with a Ph.D. and/or 50% of $5.",
    "Han gillar t.ex. äpplen, bl.a. den 17.mai, z.B. in EE.UU. oder f.eks. so.",
    "It is 50%off, so wait...then go: now, at 10:30 or 3.5 km/h.",
    "If a<b and c>d then stop, or if x<y and y > 3.",
]


@pytest.mark.parametrize("span", SPANS)
def test_a_span_is_hidden_whole(scripted, span):
    translator = scripted({"We see Tom.": "Tom sehen wir.", "We see 25.": "25 sehen wir."})
    assert translator.translate([f"We see {span}."]) == [f"{span} sehen wir."]


@pytest.mark.parametrize(
    ("span", "written", "expected"),
    [
        ("https://example.org/a", "Toms Text", "https://example.org/a s Text"),
        ("https://example.org/a", "Der Tom-Text", "Der https://example.org/a -Text"),
        ("https://example.org/a", "Da ist Tom.", "Da ist https://example.org/a."),
        ("ann@example.org", "Post-Tom", "Post- ann@example.org"),
        ("$name", "Toms Text", "$name s Text"),
        ("$count", "Der 25te Text", "Der $count te Text"),
        ("%d", "Der 25te Text", "Der %dte Text"),
        ("config.yaml", "Die Tom-Datei", "Die config.yaml-Datei"),
    ],
)
def test_a_span_does_not_run_into_an_affix_of_its_stand_in(scripted, span, written, expected):
    translator = scripted({"The text of Tom": written, "The text of 25": written})
    assert translator.translate([f"The text of {span}"]) == [expected]


@pytest.mark.parametrize("stop", [". ", "! ", "。", "。 "])
@pytest.mark.parametrize("rest", ["https://example.org/a", "https://example.org/a #topic @ann 😀", "{a}{b}"])
def test_spans_after_the_last_sentence_need_no_stand_in(scripted, stop, rest):
    translator = scripted({f"Read it{stop.strip()}": "Lies es."})
    assert translator.translate([f"Read it{stop}{rest}"]) == [f"Lies es. {rest}"]
    assert len(translator.seen) == 1


def test_prose_has_no_spans():
    assert [span.text for line in PROSE for span in built_in(line, "en")] == []
    assert not list(built_in("Fiyatlar %50 arttı.", "tr"))


def test_the_model_sees_plain_words(scripted):
    translator = scripted()
    translator.translate(
        ["Mary wrote<br/>to <b>{name}</b> and {b} %d times 😀.", "Hello %1, you have %2 books."]
    )
    assert translator.seen == ["Mary wrote to Tom and Lisa 25 times.", "Hello Tom, you have 25 books."]


def test_tags_follow_their_words_and_placeholders_their_stand_ins(scripted):
    script = {"Tom has bought the book of Maria.": "Tom hat Marias Buch gekauft.", "bought.": "kaufte"}
    lines = ["{a} has <b>bought</b> the book of {b}.", "{a} has **bought** the book of {b}."]
    assert scripted(script).translate(lines) == [
        "{a} hat {b}s Buch <b>gekauft</b>.",
        "{a} hat {b}s Buch **gekauft**.",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "Read [the book](https://example.org/a_(b)).",
        'Read **[the book](a.md "Title")**.',
        "Read [the book][ref].",
        "[![Read the book.](a.svg)](https://example.org)",
        "Read *the book*.",
        "Read _the book_.",
        "Read ~~the book~~.",
        "Read the book.[1][^2]",
        "Read the book. [1] Read the book.",
        "Read the book<sup>1</sup>.",
        "Read the book.<sup><a>[1]</a></sup>",
    ],
)
def test_links_emphasis_and_footnotes_are_hidden(scripted, line):
    translator = scripted({"Read the book.": "Lies das Buch.", "the book.": "das Buch."})
    assert translator.translate([line]) == [line.replace("Read", "Lies").replace("the book", "das Buch")]


def test_a_tag_inside_a_word_does_not_split_it(scripted):
    assert scripted({"File it.": "Leg ab."}).translate(["<u>F</u>ile it."]) == ["<u>Leg</u> ab."]


@pytest.mark.parametrize(
    "row",
    [
        "| the dog  |the dog| 20 | |",
        "\tthe dog\t\t33\tthe dog",
        "| `a | b` | the dog |",
        "{n, select,\ta {the dog}}",
    ],
)
def test_the_cells_of_a_row_are_translated_apart(scripted, row):
    translator = scripted(lambda text: "der Hund" if text.strip(".") == "the dog" else "Unsinn")
    assert translator.translate([row]) == [row.replace("the dog", "der Hund")]


def test_only_the_stand_ins_that_failed_are_replaced(scripted):
    script = {"From Tom to Maria.": "Von Tom zu Marie.", "From Tom to Lisa.": "Von Tom zu Lisa und Lisa."}
    translator = scripted(script | {"From Tom to 25.": "Von Tom zu 25."})
    assert translator.translate(["From {a} to {b}."]) == ["Von {a} zu {b}."]
    assert translator.seen == [*script, "From Tom to 25."]


def test_a_stand_in_that_is_always_doubled_comes_out_once(scripted):
    translator = scripted(lambda text: "Für {0} {0}.".format(text.strip(".").split()[1]))
    assert translator.translate(["For {a}."]) == ["Für {a}."]


@pytest.mark.parametrize(
    ("source", "translation", "span"),
    [
        ("They bought twelve apples and %d pears.", "Sie kauften 12 Äpfel.", "%d"),
        ("They bought a dozen apples and %d pears.", "Sie kauften 12 Äpfel.", "%d"),
        ("They gave {name} some tomatoes.", "Sie gaben Tomaten her.", "{name}"),
    ],
)
def test_a_repair_only_inserts(scripted, source, translation, span):
    (found,) = scripted(lambda text: translation).translate([source])
    assert found.replace(f" {span}", "", 1) == translation != found


def test_attention_places_a_dropped_stand_in(scripted):
    line, answer = "{name} was seen by the old dog.", "Der alte Hund sah nicht."
    assert scripted(lambda text: answer, links={"nicht": "Tom"}).translate([line]) == [
        "Der alte Hund sah {name} nicht."
    ]
    assert scripted(lambda text: answer).translate([line]) == ["{name} Der alte Hund sah nicht."]


@pytest.mark.parametrize(
    "marker",
    [
        "3. ",
        "3) ",
        "(a) ",
        "iv. ",
        "a)\t",
        "1.2. ",
        "- ",
        "* ",
        "• ",
        "> ",
        ">> ",
        "## ",
        "- [x] ",
        "\t",
        "    -   ",
        "  > 1. ",
        "①",
    ],
)
def test_markers_and_indentation_stay(scripted, marker):
    translator = scripted({"Tom has a car.": "Tom hat ein Auto."})
    assert translator.translate([marker + "Tom has a car."]) == [marker + "Tom hat ein Auto."]
    assert translator.seen == ["Tom has a car."]


def test_a_copied_line_keeps_its_indentation(scripted):
    assert scripted().translate(["  - 42", " \t"]) == ["  - 42", ""]


def test_markers_beside_tags_and_within_a_line(scripted):
    lines = ["<b>3.</b> Go home.", "- <b>Go home.</b>", "1. Go home. 2. Go home.", "- 😀 Go home."]
    assert scripted({"Go home.": "Geh."}).translate(lines) == [
        line.replace("Go home", "Geh") for line in lines
    ]


def test_an_ordinal_is_no_marker(scripted):
    script = {"19. yüzyılda yaşadı.": "He lived in the 19th century."}
    assert scripted(script, "tr en").translate(script) == list(script.values())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("{count, plural, one {# book} other {# books}}", "{count, plural, one {# Buch} other {# Bücher}}"),
        (
            "I have {n, plural, offset:1 =0 {no books} other {# books}} here.",
            "Ich habe {n, plural, offset:1 =0 {keine Bücher} other {# Bücher}} hier.",
        ),
        (
            "{g, select, a {I have {n, plural, one {# book} other {{n} books}}} other {here}}",
            "{g, select, a {Ich habe {n, plural, one {# Buch} other {{n} Bücher}}} other {hier}}",
        ),
        (
            "  I have {a, plural, other {# books}} here {b, select, x {} other {book}}.",
            "  Ich habe {a, plural, other {# Bücher}} hier {b, select, x {} other {Buch}}.",
        ),
    ],
)
def test_an_icu_message_is_translated_inside_its_branches(scripted, line, expected):
    def words(text):
        for pair in (
            ("I have", "Ich habe"),
            ("books", "Bücher"),
            ("book", "Buch"),
            ("no ", "keine "),
            ("here", "hier"),
        ):
            text = text.replace(*pair)
        return text

    assert scripted(words).translate([line]) == [expected]


def test_words_that_depend_on_a_branch_move_into_it(scripted):
    translator = scripted({"He likes dogs.": "Er mag Hunde.", "They likes dogs.": "Sie mögen Hunde."})
    assert translator.translate(["{g, select, male {He} other {They}} likes dogs."]) == [
        "{g, select, male {Er mag} other {Sie mögen}} Hunde."
    ]


def test_a_users_pattern(scripted):
    translator = scripted({"We see Tom.": "Tom sehen wir."})
    lines = ["We see Big Apple.", "We see ~a.org~.", "Big Apple"]
    found = translator.translate(lines, protect_pattern=["Big Apple", "~[^~]+~", "x*"])
    assert found == ["Big Apple sehen wir.", "~a.org~ sehen wir.", "Big Apple"]
    assert translator.translate(lines[:1], protect_pattern="Big Apple") == found[:1]
    for options in {"protect_pattern": "("}, {"protect_pattern": "a", "protect": False}:
        with pytest.raises(UserError, match="--protect-pattern"):
            translator.translate(lines, **options)


def test_an_nbest_list_has_no_repeats(scripted):
    translator = scripted({"Go.": ["Geh.", "Geh.", "Lauf."], "Stay.": ["Bleib."]})
    found = translator.search(["Go. Stay.", "Go. Go.", "Stay.", "42"], nbest=5)
    assert [[each.text for each in nbest] for nbest in found] == [
        ["Geh. Bleib.", "Lauf. Bleib."],
        ["Geh. Geh.", "Geh. Lauf.", "Lauf. Geh.", "Lauf. Lauf."],
        ["Bleib."],
        ["42"],
    ]


def test_a_model_that_copies_gives_any_line_back(scripted):
    chance, words = (
        random.Random(0),
        ["the", "dog", "We", "1987", "3.5", "A320", "&", "$5", "7:45", "😀", "<br/>"],
    )
    lines = [f"See {' '.join(chance.sample([*words * 4, *SPANS], 6))} now." for _ in range(150)]
    assert scripted(languages="en en").translate(lines) == lines


def test_no_line_breaks_the_translator(scripted):
    chance = random.Random(0)
    parts = [
        *"{}<>%$#&*.,:-/ \t\"'()İß万١²0159aZ",
        "",
        " ",
        ". ",
        "Tom",
        "{a, plural, one {",
        "}}",
        "million",
        SLOT,
    ]
    lines = ["".join(chance.choices(parts, k=chance.randint(1, 14))) for _ in range(400)]
    assert len(scripted(lambda text: text[::-1]).translate(lines, terms={"a": "b"})) == len(lines)


@pytest.mark.parametrize("unit", ["Tom sleeps. ", "😀", "{a} ", "A1 & ", "3-1 "])
def test_work_grows_with_the_length_of_a_line(scripted, unit):
    """This counts the characters of the strings that pass between Python functions, and not the time."""

    def work(count):
        total = 0

        def add(frame, event, result):
            nonlocal total
            if event in ("call", "return"):
                # To pass the whole line on costs nothing, but to search it does.
                most = math.inf if frame.f_globals["__name__"] == "re" else len(line) / 2
                sizes = (len(each) for each in (*frame.f_locals.values(), result) if isinstance(each, str))
                total += 1 + sum(size for size in sizes if size < most)

        line = f"Go {unit * count} now."
        sys.setprofile(add)
        try:
            translator.translate([line], split=True)
        finally:
            sys.setprofile(None)
        return total

    translator = scripted(lambda text: "Geh.")
    translator.longest = 10**6
    work(30)
    assert work(240) < 5 * work(60)


@pytest.mark.parametrize(
    ("symbols", "split", "raw"),
    [
        ("Where is the sta@@ tion ?", "Where is the sta@@ tion ?", "Where is the station?"),
        ("▁Where ▁is ▁the ▁sta tion ? is", "▁Where ▁is ▁the ▁sta tion ?", "is"),
        ("Where is the station ?", "Where is the unknown-word ?", "Where is the station?"),
    ],
)
def test_a_model_without_subwords_refuses_raw_text(scripted, symbols, split, raw):
    translator = scripted()
    translator.source = translator.target = Codec("en", symbols.split())
    translator.splits_sentences = False
    translator.translate([split, ""])
    assert translator.seen[0].startswith("Where is the")
    with pytest.raises(UserError, match=r"line 2 is raw text.*--bpe-codes"):
        translator.translate([split, raw])
    with pytest.raises(UserError, match="raw text"):
        translator.score_pairs([split], [raw])
