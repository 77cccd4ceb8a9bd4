import random
import statistics

import pytest

from fairseq_ext.nn.patterns import LV_BERT
from fairseq_ext.ordering.evolution import EvolutionConfig, Space, crossover, evolve, mutate
from fairseq_ext.utils.errors import UserError

COSTS = {"c": 5, "s": 4, "f": 8}


def distance(string):
    return sum(letter != wanted for letter, wanted in zip(string, LV_BERT, strict=False))


def asked(space, **options):
    strings = []
    met = list(evolve(space, EvolutionConfig(**options), lambda s: strings.append(s) or distance(s)))
    assert [string for _, string in met] == strings
    return strings


def test_the_papers_search_scores_1000_strings_and_beats_chance():
    evolved, drawn = asked(Space(24, COSTS)), asked(Space(24, COSTS), population=1000, generations=1)
    assert len(set(evolved)) == len(evolved) == len(set(drawn)) == 1000
    assert min(map(distance, evolved)) <= 2 < 6 <= min(map(distance, drawn))


def test_the_seed_decides_and_more_generations_only_extend():
    space = Space(12, COSTS)
    assert (
        asked(space, generations=2)
        == asked(space, generations=3)[:100]
        != asked(space, generations=2, seed=2)
    )


@pytest.mark.parametrize("budget", [96, 98, 120])
def test_no_string_is_over_the_budget_however_tight(budget):
    strings = asked(Space(24, COSTS, budget), population=10, generations=3)
    assert max(sum(map(COSTS.get, string)) for string in strings) <= budget
    assert len(set(strings)) == (1 if budget == 96 else 30)


def test_a_small_space_is_exhausted():
    assert len(set(strings := asked(Space(3, COSTS)))) == len(strings) == 27


def test_children_come_from_the_best_so_far():
    strings = asked(Space(24, COSTS), population=20, generations=2, parents=2, crossover_share=1)
    mother, father = sorted(strings[:20], key=distance)[:2]
    for child in strings[20:]:
        assert all(letter in pair for letter, *pair in zip(child, mother, father, strict=True))


def test_the_rates_of_crossover_and_mutation():
    generator = random.Random(0)
    assert crossover("c" * 4000, "s" * 4000, generator).count("c") == pytest.approx(2000, abs=100)
    changed = [24 - mutate("c" * 24, "csf", 0.1, generator).count("c") for _ in range(2000)]
    assert statistics.mean(changed) == pytest.approx(
        24 * 0.1 * 2 / 3, abs=0.1
    )  # a redraw may repeat the letter


def test_impossible_settings_are_refused():
    with pytest.raises(UserError, match=r"--mutation-prob is 1\.5"):
        EvolutionConfig(mutation_prob=1.5)
    with pytest.raises(ValueError, match="over the budget"):
        Space(2, COSTS, 7)
