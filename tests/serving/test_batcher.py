"""The order in which a model's thread does its work. No test measures time."""

import queue

import pytest

import fairseq_ext
from fairseq_ext.serving.batcher import Batcher, tokens_a_turn
from tests.serving.helpers import Shouting, wait_until

LONG = "endless " * 1000


@pytest.fixture(autouse=True)
def _pause_at_every_step(monkeypatch):
    monkeypatch.setattr("fairseq_ext.serving.batcher.TURN_SECONDS", 0)


@pytest.fixture
def held():
    """A batcher whose model is busy until `go` is set, so that what is submitted waits together."""
    model = Shouting()
    model.go.clear()
    batcher = Batcher(model, {}, 5)
    batcher.submit(["first"])
    assert model.busy.wait(60)
    yield model, batcher
    model.go.set()
    model.end.set()
    batcher.close()


def text(future):
    return future.result(60)[0][0].text


def test_a_failure_reaches_only_the_request_at_fault(held):
    model, batcher = held
    futures = [batcher.submit([line]) for line in ("a", "b", "poison", "panic", "c")]
    model.go.set()
    assert [str(each.exception(60) or text(each)) for each in futures] == [
        "A",
        "B",
        "poisoned",
        "panicked",
        "C",
    ]


def test_short_requests_overtake_longer_ones_at_every_level(held):
    model, batcher = held
    long, medium, short = (batcher.submit([line]) for line in (LONG, LONG[:1000], "a"))
    model.go.set()
    assert text(short) == "A"
    assert text(batcher.submit(["b"])) == "B"
    assert not (long.done() or medium.done())
    model.end.set()
    assert (text(long), text(medium)) == (LONG.upper(), LONG[:1000].upper())
    assert model.batches == [1] * 5  # Nothing was translated twice.


def test_a_batch_goes_on_without_the_request_that_was_cancelled(held):
    model, batcher = held
    gone, kept = batcher.submit(["endless"] * 2), batcher.submit(["a"])
    model.busy.clear()
    model.go.set()
    assert model.busy.wait(60)
    gone.cancel()
    assert (text(kept), model.batches) == ("A", [1, 1])
    assert model.stopped.is_set()


def test_a_cancelled_request_frees_its_place_and_is_never_translated(held):
    model, batcher = held
    futures = [batcher.submit(["a"]) for _ in range(5)]
    with pytest.raises(queue.Full):
        batcher.submit(["b"])
    for future in futures[:2]:
        future.cancel()
    last = batcher.submit(["b"])
    futures[2].cancel()
    model.go.set()
    assert (text(last), model.batches) == ("B", [1, 3])


def test_a_real_search_gives_the_same_translations_after_a_pause(toy_data, toy_model):
    lines, translator = (toy_data / "raw/test.en").read_text().splitlines(), fairseq_ext.load(toy_model)
    batcher, order = Batcher(translator, {}, 5), []
    with batcher.changed:  # Both wait before the thread looks.
        futures = [batcher.submit(part) for part in (lines, lines[:1])]
        for future in futures:
            future.add_done_callback(order.append)
    batcher.close()
    assert order == futures[::-1]
    assert [each.result() for each in futures] == [translator.search(lines), translator.search(lines[:1])]


def test_a_slow_encoder_gets_a_long_request_in_small_parts(toy_model, echo, monkeypatch):
    monkeypatch.setattr("fairseq_ext.serving.batcher.TURN_SECONDS", 0.5)
    translator, asked = fairseq_ext.load(toy_model), []
    for seconds, tokens in (0.001, 2048), (0.25, 256):
        monkeypatch.setattr("timeit.repeat", lambda run, seconds=seconds, **_: (run(), [9, seconds])[1])
        assert tokens_a_turn(translator) == tokens
    search = translator.search
    translator.search = lambda lines, **options: asked.append(options.get("max_tokens")) or search(lines)
    for options in {}, {"max_tokens": 999}:
        batcher = Batcher(translator, options, 5, tokens)
        for line in "a", LONG:
            batcher.submit([line]).result(60)
        batcher.close()
    assert asked == [None, 256, 999, 999]


def test_each_thread_takes_its_share_of_a_crowd():
    model = Shouting()
    model.go.clear()
    batcher = Batcher(model, {}, 9, threads=2)
    with batcher.changed:
        futures = [batcher.submit([line]) for line in "abcdef"]
    wait_until(lambda: batcher.running == 6)
    model.go.set()
    assert (list(map(text, futures)), model.batches) == (list("ABCDEF"), [3, 3])
    batcher.close()
