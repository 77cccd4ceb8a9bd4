import io
from unittest import mock

from tests.helpers import fairseq

MODEL = "--arch dlcl_transformer_tiny --encoder-layers 2 --no-epoch-checkpoints"


def sets_of(data, splits=("train", "valid", "test")):
    return [f"--{split}={data.parent / 'text' / split}" for split in splits]


def generate(data, *flags):
    return fairseq("generate", data, "--beam", 2, "--num-workers", 0, "--max-len-b", 20, *flags)


def interactive(data, text, *flags):
    with mock.patch("sys.stdin", io.StringIO(text)):
        return fairseq("interactive", data, "--beam", 2, *flags)


def column(output, kind):
    """The last field of fairseq's S-, H- or D- lines."""
    return [line.split("\t")[-1] for line in output.split("\n") if line.startswith(f"{kind}-")]
