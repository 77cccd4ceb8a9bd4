"""Glossaries as users write them, and their terms in translations."""

import numpy as np
import pytest

from fairseq_ext.text.protected.placing import Attention, Placer, token_ranges
from fairseq_ext.utils.errors import UserError

SCRIPT = {"I see the dog.": "Ich sehe den Hund."}
LINKS = {"Hund": "dog"}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="terms.tsv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize("text", ["", "\n\n", "source\ttarget\n"])
def test_an_empty_glossary_changes_nothing(scripted, saved, text):
    assert scripted(SCRIPT).translate(SCRIPT, terms=saved(text)) == ["Ich sehe den Hund."]


@pytest.mark.parametrize(
    "header",
    [
        "en\tde",
        "English\tTranslation",
        "English\tGerman",
        "en-US\tde-DE",
        "Englisch\tDeutsch",
        "Source term\tTarget term",
        "Term (EN)\tTerm (DE)",
    ],
)
def test_a_header_is_no_term(scripted, saved, header):
    line = f"I see {header.split(chr(9))[0]} now."
    found = scripted(SCRIPT, links=LINKS).translate([line, *SCRIPT], terms=saved(f"{header}\ndog\tWauwau\n"))
    assert found == [line, "Ich sehe den Wauwau."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'en,de\r\ndog,"Wau, wau"\r\n,\r\n'),
        ("a.CSV", "\ufeffdog;Wau, wau\n"),
        ("a.csv", '"a;b",c\ndog,"Wau, wau"\n'),
        ("a.csv", 'English,German,Note\ndog,"Wau, wau","two\nlines"\n'),
        ("a.tsv", 'English\tGerman\tNote\ndog\t"Wau, wau"\tnot Hund\n'),
    ],
)
def test_a_glossary_from_a_spreadsheet(scripted, saved, name, text):
    assert scripted(SCRIPT, links=LINKS).translate(SCRIPT, terms=saved(text, name)) == [
        "Ich sehe den Wau, wau."
    ]


@pytest.mark.parametrize("text", ["en\tde\tNote\ndog\t\tto do", "a\tb\ndog\tHund\tnoun"])
def test_a_note_is_never_taken_for_a_term(scripted, saved, text):
    with pytest.raises(UserError, match="line 2"):
        scripted().translate(["Go."], terms=saved(text))


def test_a_term_with_a_figure_leaves_no_miscopy(scripted):
    translator = scripted({"I like Windows 11.": "Ich mag 111.", "I like Tom.": "Ich mag Tom."}, links={})
    assert translator.translate(["I like Windows 11."], terms={"Windows 11": "Win 11"}) == ["Ich mag Win 11."]


def test_a_first_row_that_is_a_term_stays_one(scripted, saved):
    for source, target in ("English", "Englisch"), ("source", "Quelle"), ("no", "nein"):
        assert scripted().translate([f"It is {source}."], terms=saved(f"{source}\t{target}")) == [
            f"It is {target}."
        ]


def test_a_glossary_for_the_other_direction_is_refused(scripted, saved):
    with pytest.raises(UserError, match=r"de-en.*en-de"):
        scripted().translate(["Go."], terms=saved("German\tEnglish\nHund\tdog"))
    with pytest.raises(UserError, match="first column"):
        scripted().translate(["Go."], terms=saved("Target\tSource\nHund\tdog"))


@pytest.mark.parametrize("term", ["Acme®", "Acme™ Pro", "Node.js", "A320", "C++"])
def test_terms_with_signs_match(scripted, term):
    assert scripted().translate([f"I like {term} now."], terms={term: "Zeta®"}) == ["I like Zeta® now."]


def test_a_term_inside_a_url_does_not_match(scripted):
    line = "See https://node.js/dog now."
    assert scripted().translate([line], terms={"node.js": "x", "dog": "Hund"}) == [line]


def test_terms_match_in_a_line_of_capitals(scripted):
    terms = {"Acme Cloud": "Acme-Wolke", "iPad": "Tafel"}
    assert scripted().translate(["GET ACME CLOUD ON THE IPAD."], terms=terms) == [
        "GET ACME-WOLKE ON THE TAFEL."
    ]


def test_an_unlikely_term_takes_the_place_of_the_models_word(scripted):
    with_attention = scripted(SCRIPT, links=LINKS)
    without = scripted(SCRIPT | {"I see the Tom.": "Ich sehe den Tom."})
    for translator in with_attention, without:
        assert translator.translate(SCRIPT, terms={"dog": "Wauwau"}) == ["Ich sehe den Wauwau."]


def test_a_likely_term_is_not_just_added_to_the_models_word(scripted, monkeypatch):
    monkeypatch.setattr("fairseq_ext.decoding.jobs.MOST_COST", 99)
    assert scripted(SCRIPT, links=LINKS).translate(SCRIPT, terms={"dog": "Wauwau"}) == [
        "Ich sehe den Wauwau."
    ]


@pytest.mark.parametrize(
    ("second", "expected"),
    [("Ich erblicke den Hund", "Ich sehe den Wauwau."), ("Ich sehe das", "Ich sehe das Wauwau")],
)
def test_a_reworded_translation_must_lose_the_models_word(scripted, monkeypatch, second, expected):
    monkeypatch.setattr("fairseq_ext.decoding.jobs.MOST_COST", 99)
    answers = iter(["Ich sehe den Hund.", second])
    translator = scripted(lambda text: next(answers), links=LINKS)
    assert translator.translate(SCRIPT, terms={"dog": "Wauwau"}) == [expected]


@pytest.mark.parametrize(
    ("translation", "weights", "replaced"),
    [
        ("▁ein ▁Auto", [0.55, 0.9], "Auto"),
        ("▁des ▁Auto s", [0.1, 0.9, 0.1], "Autos"),
        ("▁pomme ▁de ▁terre", [0.9, 0.8, 0.85], "pomme de terre"),
        ("▁die ▁Auto schl üssel", [0.1, 0.8, 0.1, 0.05], None),
    ],
)
@pytest.mark.parametrize("on_words", [1, 0.4], ids=["sharp", "resting on the end symbol"])
def test_a_term_replaces_no_article_and_no_compound(translation, weights, replaced, on_words):
    text = translation.replace(" ", "").replace("▁", " ").strip()
    weights = on_words * np.array([weights, 1 - np.array(weights)]).T
    attention = Attention([(0, 3), (4, 7)], token_ranges(translation.split(), text), weights)
    found = Placer("car key", text, attention).words_for((0, 3), text)
    assert (found and text[slice(*found)]) == replaced


def test_a_term_that_the_model_writes_needs_no_second_search(scripted):
    translator = scripted(SCRIPT)
    assert translator.translate(SCRIPT, terms={"dog": "Hund"}) == ["Ich sehe den Hund."]
    assert translator.seen == list(SCRIPT)
