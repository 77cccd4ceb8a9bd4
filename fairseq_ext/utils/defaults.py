"""Values that several parts of the package must agree on. It imports nothing heavy, so that --help stays quick."""

from dataclasses import dataclass

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")  # the first symbols of every fairseq dictionary
BOS, PAD, EOS, UNK = range(len(SPECIALS))
POSITIONS = 1024  # fairseq's limit on a sentence, with its end symbol


@dataclass(frozen=True)
class Decoding:
    beam: int = 4
    lenpen: float = 1.0
    max_tokens: int = 2048  # source tokens in a batch
    precision: str = "float32"
