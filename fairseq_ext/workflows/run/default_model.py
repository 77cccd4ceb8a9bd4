"""The model that `run` trains when no --arch is given."""

from argparse import ArgumentParser
from dataclasses import replace

from fairseq_ext.checkpoints import average, store
from fairseq_ext.config.flags import CONFIGS, ReportingConfig, add_flags
from fairseq_ext.config.resolve import TWO_STACKS
from fairseq_ext.workflows.run.request import BEST_PER_MINUTE, BEST_RATE, Request


def _builds_on_a_model(request: Request) -> bool:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    add_flags(parser, TWO_STACKS, tuple(config for config in CONFIGS if config is not ReportingConfig))
    flags = {*parser._option_string_actions, "--continue-once", "--finetune-from-model"}
    return bool(request.grow_by) or any(word.partition("=")[0] in flags for word in request.train_flags)


def with_default_model(request: Request) -> Request:
    """Model flags, weights to start from and a folder's own run all keep `Request`'s DLCL as their base."""
    if (request.data / "dict.txt").is_file():
        return replace(request, arch="deep_transformer_lm_tiny")
    saved = [store.options(store.load(path), "model") for path in average.files(request.checkpoints)[-1:]]
    if _builds_on_a_model(request) or any(flags.get("arch") == request.arch for flags in saved):
        return request
    rate = ["--lr", str(BEST_RATE)]  # first, so that the user's own counts
    return replace(request, arch=BEST_PER_MINUTE, train_flags=[*rate, *request.train_flags])
