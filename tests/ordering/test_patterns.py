import random

import pytest

from fairseq_ext.nn.patterns import LV_BERT, divide, expand, format_layers, sandwich
from fairseq_ext.utils.errors import UserError

LETTERS = "sxfcd"


@pytest.mark.parametrize(
    ("pattern", "expanded"),
    [
        ("s*6 (sf)*10 f*6", "s" * 6 + "sf" * 10 + "f" * 6),
        (" ( s * 2 f ) * 2 ", "ssfssf"),
        ("((sc)*2 f|)*2", "scscf|scscf|"),
        ("s*0 sf", "sf"),
        ("(" * 5000 + "s" + ")" * 5000, "s"),
    ],
    ids=range(5),
)
def test_repeats(pattern, expanded):
    assert expand(pattern, LETTERS) == expanded


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("sf Sf", "character 4: 'S' is not a sublayer.*'sf >>>Sf'"),
        ("s(sf", "character 2: this bracket is never closed"),
        ("sf)*2", "character 3: this bracket closes nothing"),
        ("*2", "character 1"),
        ("sf*", "character 3"),
        ("s*-1", "character 2"),
        ("s*2*2", "character 4"),
        ("s|*2", "character 3"),
        ("(sf)6", "character 5"),
        ("s(|)*9", "character 4: the brackets hold no sublayer"),
        ("((s*999)*999)*999", "character 9: more than 20,000"),
        ("s*" + "9" * 5000, "more than 20,000"),
        (" | ", "holds no sublayer"),
        ("s" * 200_000, "over 100,000 characters"),
    ],
    ids=range(14),
)
def test_a_mistake_is_refused_with_its_place(pattern, words):
    with pytest.raises(UserError, match=words):
        expand(pattern, LETTERS)


@pytest.mark.parametrize(
    ("expanded", "size", "count", "layers"),
    [
        ("ssfsff", 2, None, "ss fs ff"),
        ("sfsfc", 2, None, "sf sfc"),
        ("x", 3, None, "x"),
        ("fsffsf", 2, 2, "fsf fsf"),
        ("s|fsf||c", 2, None, "s fsf c"),
    ],
)
def test_layers(expanded, size, count, layers):
    assert divide(expanded, size, count) == tuple(layers.split())


def test_formatting_round_trips():
    rng = random.Random(0)
    for _ in range(200):
        layers = tuple("".join(rng.choices("sf", k=rng.randint(1, 3))) for _ in range(rng.randint(1, 9)))
        assert divide(expand(format_layers(layers), LETTERS), 2) == layers


def test_the_papers_orders():
    assert [sandwich(3, k) for k in range(3)] == ["sfsfsf", "ssfsff", "sssfff"]
    assert sandwich(3, 1, "sx") == "sxsxfsxff"
    assert " ".join(LV_BERT) == "c c s f f s c f f s c c s f c f s c f c s s f s"
