"""Which target words translate which source words, by IBM model 1 on a folder's training pairs."""

from itertools import islice

import numpy as np
from scipy import sparse
from tqdm import tqdm

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID

MOST_PAIRS = 1_000_000  # From a larger corpus, evenly spaced pairs are read.
ROUNDS = 3


def _bags(data: DataFolder, split: str, language: str, codec: Codec) -> sparse.csr_array:
    """Return how often each sentence has each word, [sentences, vocabulary]."""
    step = -(-data.pairs(split) // MOST_PAIRS)
    rows = [np.array(ids, np.int32) for ids in islice(data.dataset(split, language), 0, None, step)]
    words, ends = np.concatenate(rows), np.cumsum([0, *map(len, rows)], dtype=np.int32)
    shape = len(rows), FIRST_ID + len(codec.symbols)
    return sparse.csr_array((np.ones(len(words), np.float32), words, ends), shape)


def expected_links(data: DataFolder, split: str) -> sparse.csr_array:
    """Return the expected counts of links, [source vocabulary, target vocabulary].

    The end symbol serves as the empty word. Within a round, each target word's column is independent of the others.
    """
    sources = _bags(data, split, data.source_lang, data.source_codec)
    targets = _bags(data, split, data.target_lang, data.target_codec).tocsc()
    sources.sum_duplicates()
    targets.sum_duplicates()
    counts = (sources.T @ targets).tocsc()  # This has an entry for every two words that meet in a pair.
    odds = np.zeros(sources.shape[1], np.float32)
    for done in tqdm(range(ROUNDS), desc="aligning", unit="round", disable=None, leave=False):
        counts.data = (
            counts.data / counts.sum(1)[counts.indices] + 1e-12 if done else np.ones_like(counts.data)
        )
        for word in np.flatnonzero(np.diff(targets.indptr)):
            uses, column = (slice(*each.indptr[word : word + 2]) for each in (targets, counts))
            sentences, partners = sources[targets.indices[uses]], counts.indices[column]
            odds[partners] = counts.data[column]
            counts.data[column] *= (targets.data[uses] / (sentences @ odds) @ sentences)[partners]
    return counts.tocsr()


def likely_words(data: DataFolder, split: str, best: int, frequent: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two parts of a shortlist.

    The first, [source vocabulary, best + 1], has each source word's `best` translations, and the word itself if
    the target has it. The second, [target vocabulary], marks the special symbols and the `frequent` commonest words.
    """
    counts = expected_links(data, split)
    translations = np.zeros((counts.shape[0], best + 1), np.int32)
    for word in range(FIRST_ID, len(translations)):
        row = slice(*counts.indptr[word : word + 2])
        found = counts.indices[row][np.argsort(-counts.data[row], kind="stable")[:best]]
        translations[word, : len(found)] = found
    ids = {symbol: id_ for id_, symbol in enumerate(data.target_codec.symbols, FIRST_ID)}
    translations[FIRST_ID:, -1] = [ids.get(symbol, 0) for symbol in data.source_codec.symbols]
    always = np.arange(counts.shape[1]) < FIRST_ID
    always[FIRST_ID + np.argsort(-counts.sum(0)[FIRST_ID:], kind="stable")[:frequent]] = True
    return translations, always
