"""`fairseq-ext check`."""

import json

import pytest
import torch

from fairseq_ext.nn.losses import cross_entropy as loss
from fairseq_ext.nn.sublayers import attention
from fairseq_ext.workflows.check import training
from fairseq_ext.workflows.check.training import judge_speed


@pytest.mark.slow
def test_everything_passes_or_says_why_it_was_skipped(cli, monkeypatch):
    # One level round is added, so that no clock decides this test.
    monkeypatch.setattr(training, "judge_speed", lambda ratios, model: judge_speed([*ratios, 1], model))
    outcome = cli("check", "--json")
    checks = {each["name"]: each for each in json.loads(outcome.out)["checks"]}
    assert [each for each in checks.values() if each["status"] == "fail" or not each["detail"]] == []
    assert (
        checks["training on all ranks, Muon in bfloat16"]["status"]
        == checks["dlcl_transformer_tiny, float16"]["status"]
        == "pass"
    )
    assert "stock" in checks["speed of decoding"]["detail"]
    assert checks["--cuda-graphs"]["status"] == ("pass" if torch.cuda.is_available() else "skip")


def test_being_slower_than_stock_is_a_failure():
    assert "1.50x stock" in judge_speed([0.9, 1.5, 1.6], "a model")
    with pytest.raises(AssertionError, match=r"0\.80x stock"):
        judge_speed([0.7, 0.8, 0.9], "a model")


def test_it_catches_planted_faults(cli, monkeypatch, capfd):
    attend = attention.attend

    def without_a_mask_in_float16(q, k, v, bias, *more):
        return attend(q, k, v, None if q.dtype == torch.float16 else bias, *more)

    monkeypatch.setattr(attention, "attend", without_a_mask_in_float16)
    monkeypatch.setattr(loss, "_HALF_FACTOR", 2.0**17)
    with pytest.raises(SystemExit, match="1"):
        cli("check", "--only", "dlcl_transformer_tiny, float", "--only", "fused loss, float")
    rows = [
        [cell.strip() for cell in line.split("|")[1:3]]
        for line in capfd.readouterr().out.splitlines()
        if ", float" in line
    ]
    assert [status for _, status in rows] == ["pass", "fail", "pass", "fail"]
    assert cli("check", "--only", "nothing").refused("nothing")
