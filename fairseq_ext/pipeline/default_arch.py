"""The model that `run` trains when no --arch is given."""

from argparse import ArgumentParser

from fairseq_ext.checkpoints import average, store
from fairseq_ext.pipeline.request import BEST_PER_MINUTE, Request
from fairseq_ext.plugin.flags import CONFIGS, ReportingConfig, add_flags
from fairseq_ext.plugin.resolve import TWO_STACKS


def _builds_on_a_model(request: Request) -> bool:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    add_flags(parser, TWO_STACKS, tuple(config for config in CONFIGS if config is not ReportingConfig))
    flags = {*parser._option_string_actions, "--continue-once", "--finetune-from-model"}
    return bool(request.grow_by) or any(word.partition("=")[0] in flags for word in request.train_flags)


def default_arch(request: Request) -> str:
    """Model flags, weights to start from and a folder's own run all keep `Request`'s DLCL as their base."""
    for path in average.files(request.checkpoints)[-1:]:
        if store.options(store.load(path), "model").get("arch") == Request.arch:
            return Request.arch
    return Request.arch if _builds_on_a_model(request) else BEST_PER_MINUTE
