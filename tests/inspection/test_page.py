import dataclasses

import pytest
import torch
from lxml import html

from fairseq_ext.inspection.page import render
from fairseq_ext.inspection.summary import summarize
from fairseq_ext.nn.costs import Lengths
from tests.ordering.test_aeiuorder import small


def summary_of(flags):
    model = small(flags)
    return model, dataclasses.replace(summarize(model, Lengths(), trained=True), updates=7)


@pytest.mark.parametrize(
    ("flags", "cells"),
    [
        ("dlcl_transformer_tiny --encoder-layers 3 --weight-type vector", 10 + 6),
        ("macaron_transformer_tiny --encoder-layers 2 --encoder-connection transparent", 2 * 3),
        ("delight_transformer_lm_tiny --decoder-connection fusion", 5),
        ("deep_transformer_tiny --encoder-pattern cf", 0),
    ],
)
def test_the_page_draws_every_weight_and_spectrum(flags, cells):
    _, summary = summary_of(flags)
    page = html.fromstring(render(summary, "model.pt"))
    assert len(page.xpath("//rect/title[contains(., ' reads y')]")) == cells
    assert len(page.xpath("//circle")) == sum(len(stack.spectra) for stack in summary.stacks.values()) > 0
    assert page.xpath("//script | //*[@src or @href]") == []
    assert f"{summary.parameters:,}" in page.text_content()


def test_a_cell_shows_its_own_weight():
    model, summary = summary_of("dlcl_transformer_tiny --encoder-layers 3")
    with torch.no_grad():
        weight = model.encoder.stack.connection.weight[2, 1, 0].item()
    assert f"layer 3 reads y1: {weight:.3f}" in render(summary, "model.pt")


def test_names_are_escaped():
    name = "<script>alert('&')</script>.pt"
    _, summary = summary_of("deep_transformer_tiny --encoder-layers 1")
    page = html.fromstring(render(dataclasses.replace(summary, arch="<b>"), name))
    assert page.xpath("//script") == []
    assert (page.findtext(".//title"), page.findtext(".//h1")) == (name, "<b>")


def test_the_command_writes_a_page_and_keeps_an_old_one(cli, tmp_path):
    command = [
        "inspect",
        "--arch",
        "deep_transformer_tiny",
        "--vocab-size",
        50,
        "--html",
        tmp_path / "a.html",
    ]
    assert cli(*command).status == 0
    assert html.parse(tmp_path / "a.html").xpath("//h2/text()") == ["Blocks"]
    assert cli(*command).refused("already exists")
