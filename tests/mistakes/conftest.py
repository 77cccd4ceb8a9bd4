"""Mistakes that would give a wrong result without a word."""

import pytest

from fairseq_ext.cli import main
from tests.helpers import train
from tests.mistakes.helpers import MODEL, sets_of


@pytest.fixture(scope="package")
def model(toy_model):
    return toy_model


@pytest.fixture(scope="package")
def other_data(toy_data, tmp_path_factory):
    """As many symbols as the toy data has, but two of them change places."""
    folder = tmp_path_factory.mktemp("other")
    assert main(["prepare", "--like", str(toy_data), *sets_of(toy_data), f"--out={folder}"]) == 0
    for path in folder.glob("dict.*.txt"):
        *first, a, b = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join([*first, b, a]))
    return folder


@pytest.fixture(scope="package")
def other_model(other_data, tmp_path_factory):
    return train(other_data, tmp_path_factory.mktemp("other-model"), MODEL)
