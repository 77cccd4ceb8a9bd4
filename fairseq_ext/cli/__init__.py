"""The `fairseq-ext` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from fairseq_ext.utils.errors import UserError, report
from fairseq_ext.utils.processes import collect_garbage_rarely
from fairseq_ext.utils.version import __version__

# command: (module, summary). A module is imported only when its command runs.
COMMANDS = {
    "setup": ("setup", "install fairseq if there is none, and check the environment"),
    "check": ("check", "test every model and fast path on this machine's devices"),
    "demo": ("demo", "train and translate on a built-in synthetic corpus"),
    "prepare": ("prepare", "turn raw parallel text into a fairseq data folder"),
    "prepare-text": ("prepare_text", "turn raw text of one language into a folder for language models"),
    "run": ("run", "train a translation or language model, and score it"),
    "study": ("study", "train a list of systems at equal cost, and compare them"),
    "translate": ("translate", "translate raw lines"),
    "score-pairs": ("score_pairs", "a model's score of each given pair"),
    "distill": ("distill", "train a student on a teacher's translations"),
    "backtranslate": ("backtranslate", "turn text of one language into synthetic pairs"),
    "score": ("score", "BLEU and chrF, or a paper's protocol"),
    "average": ("average", "average the last or best checkpoints"),
    "import": ("import_", "convert a Hugging Face model, or a checkpoint of fairseq, DLCL or DeLighT"),
    "deepen": ("deepen", "add encoder layers to a trained model, keeping its logits"),
    "shortlist": ("shortlist", "store each source word's likely translations in a model"),
    "export": ("export", "write a model for ONNX Runtime or CTranslate2"),
    "serve": ("serve", "answer LibreTranslate's HTTP requests"),
    "inspect": ("inspect", "show a model's pattern, parameters, MACs and weights"),
    "reorder": ("reorder", "apply AEIUOrder to a checkpoint"),
    "search": ("search", "find the best pattern in a trained supernet"),
    "glue": ("glue", "fine-tune a masked LM on GLUE, and score it"),
}
_RUNTIME = "only translate, score-pairs and serve work without it, on an ONNX folder"
_REMEDIES = {
    "fairseq": "run `fairseq-ext setup`",
    "torch": f"{_RUNTIME}; for the rest, install fairseq-ext with its dependencies",
    **dict.fromkeys(
        ("filelock", "lxml", "matplotlib", "omegaconf", "sacrebleu", "tabulate"),
        "install fairseq-ext with its dependencies",
    ),
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "run `pip install onnxruntime onnxscript`"),
    **dict.fromkeys(("huggingface_hub", "safetensors"), "run `pip install huggingface_hub safetensors`"),
    **dict.fromkeys(("starlette", "uvicorn"), "run `pip install starlette uvicorn python-multipart`"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{COMMANDS[command][0]}")


def command_parser(command: str) -> Parser:
    parser = Parser(prog=f"fairseq-ext {command}", description=COMMANDS[command][1], allow_abbrev=False)
    _module(command).add_arguments(parser)
    return parser


def _dispatch(argv: list[str]) -> None:
    top = Parser(
        prog="fairseq-ext",
        description="Deep translation encoders for fairseq.",
        epilog="commands:\n" + "\n".join(f"  {name:<15}{about}" for name, (_, about) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"fairseq-ext {__version__}")
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    command = top.parse_args(argv[:1]).command
    module = _module(command)
    # A command that hands flags on to fairseq supplies its own `parse(parser, argv)`.
    module.run(getattr(module, "parse", Parser.parse_args)(command_parser(command), argv[1:]))


def guarded(command: Callable[[], None]) -> int:
    """Run with logs on standard error, and return the exit status. A mistake is one line, not a traceback."""
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    logging.getLogger("fairseq_ext").setLevel(logging.INFO)
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UserError as error:
        return report(error)
    except OSError as error:
        return report(f"{error.filename}: {error.strerror}" if error.filename else error)
    except ModuleNotFoundError as error:
        if error.name not in _REMEDIES:
            raise
        return report(f"{error.name} is not installed; {_REMEDIES[error.name]}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv`, the process is taken to be the command's own."""
    if argv is None:
        collect_garbage_rarely()
    return guarded(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))
