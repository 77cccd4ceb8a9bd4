"""Where released modules and names are now. Old imports resolve through these two tables."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGE = "fairseq_ext"

# Old path: new path. Both give the same module object. None is a package that held only moved modules.
MODULES: dict[str, str | None] = {
    "allocator": "utils.allocator",
    "budget": "training.budget",
    "defaults": "utils.defaults",
    "environment": "compat.install",
    "errors": "utils.errors",
    "files": "utils.files",
    "options": "utils.options",
    "processes": "utils.processes",
    "text": "utils.text",
    "translator": "plugin.translator",
    "checkpoints.export": "export.ctranslate2",
    "compat.hook": "startup.hook",
    "compat.importing": "startup.importer",
    "compat.mends": "compat.patches",
    "compat.patching": "compat.wrapping",
    "compat.ranks": "compat.distributed",
    "compat.safe_loading": "checkpoints.safe_loading",
    "glue": None,
    "glue.evaluation": "workflows.glue_benchmark.evaluation",
    "glue.metrics": "scoring.glue_metrics",
    "glue.plan": "workflows.glue_benchmark.plan",
    "glue.reading": "corpus.glue_files",
    "glue.request": "workflows.glue_benchmark.request",
    "glue.run": "workflows.glue_benchmark.run",
    "glue.tasks": "corpus.glue_tasks",
    "inspection.costs": "nn.costs",
    "nn.basic": "nn.linear",
    "nn.connection": "nn.connections.base",
    "nn.dlcl": "nn.connections.dlcl",
    "nn.history": "nn.connections.history",
    "ordering.companions": "ordering.optimizer_state",
    "ordering.patterns": "nn.patterns",
    "pipeline": None,
    "pipeline.commands": "workflows.commands",
    "pipeline.default_arch": "workflows.run.default_model",
    "pipeline.devices": "workflows.devices",
    "pipeline.evaluation": "workflows.run.evaluation",
    "pipeline.locking": "workflows.folder",
    "pipeline.plan": "workflows.run.plan",
    "pipeline.progress": "workflows.progress",
    "pipeline.records": "workflows.logs",
    "pipeline.request": "workflows.run.request",
    "pipeline.run": "workflows.run.translation",
    "plugin.bert.optimizer": "training.bert_adam",
    "plugin.bert.presets": "config.bert_presets",
    "plugin.coders": "plugin.encoder_decoder",
    "plugin.flags": "config.flags",
    "plugin.idle": "config.unused_flags",
    "plugin.importing": "workflows.import_checkpoint",
    "plugin.optimizer": "training.adam",
    "plugin.presets": "config.presets",
    "plugin.reorder": "checkpoints.reorder",
    "plugin.resolve": "config.resolve",
    "plugin.schedule": "training.schedule",
    "plugin.training": None,
    "plugin.training.divergence": "training.divergence",
    "plugin.training.growth": "training.growth",
    "plugin.training.memory": "training.memory",
    "plugin.training.precision": "training.precision",
    "plugin.training.reordering": "training.reordering",
    "plugin.training.resume": "training.resume",
    "plugin.training.sparse": "training.supernet",
    "plugin.training.termination": "training.termination",
    "plugin.training.trainer": "training.trainer",
    "plugin.vocabulary": "nn.vocabulary",
    "search": None,
    "search.extraction": "workflows.pattern_search.extraction",
    "search.fitness": "workflows.pattern_search.fitness",
    "search.journal": "workflows.pattern_search.journal",
    "search.report": "workflows.pattern_search.report",
    "search.request": "workflows.pattern_search.request",
    "search.run": "workflows.pattern_search.run",
    "search.sizes": "workflows.pattern_search.sizes",
}

# Names that left a module or were renamed. The module's present path: {old name: present path and name}.
NAMES: dict[str, dict[str, str]] = {
    "compat.distributed": {"apply": "compat.patches.apply"},
    "config.bert_presets": {
        "HEAD_DIM": "nn.masked_lm.HEAD_DIM",
        "MASKED_LMS": "config.presets.MASKED_LMS",
        "load_pretrained": "checkpoints.loading.load_pretrained",
        "resolve_bert": "plugin.bert.model.resolve_bert",
    },
    "config.resolve": {"DECODER_ONLY": "nn.models.DECODER_ONLY"},
    "plugin.bert.model": {name: f"nn.masked_lm.{name}" for name in ("HEAD_DROPOUT", "RTD", "SENTENCE_HEAD")},
    "plugin.translator": {
        "LONGEST_PIECE": "decoding.pieces.LONGEST_PIECE",
        "PRECISIONS": "decoding.translator.PRECISIONS",
    },
    "workflows.run.translation": {"AVERAGED_SHARE": "workflows.run.training.AVERAGED_SHARE"},
    "workflows.run.plan": {
        name: f"config.recipes.{name}"
        for name in ("BASE", "DEEP", "DEEP_FROM_LAYERS", "TINY", "TINY_POST_NORM")
    },
    "config.flags": {"VocabularyConfig": "nn.config.VocabularyConfig"},
    "config.unused_flags": {
        "refuse_idle_flags": "config.unused_flags.refuse_unused_flags",
        "warn_of_idle_flags": "config.unused_flags.warn_of_unused_flags",
    },
    "corpus.cleaning": {"base_language": "corpus.languages.without_region"},
    "corpus.tokenizers": {"tokenizer_for": "corpus.tokenizers.word_tokenizer"},
    "decoding.beam": {
        "UNKNOWN": "utils.defaults.UNK",
        "beam_search": "decoding.torch_decoder.beam_search",
        "best_candidates": "decoding.torch_decoder.best_candidates",
    },
    "inspection.sources": {
        "LARGEST_VOCABULARY": "plugin.inspection.LARGEST_VOCABULARY",
        "of_arch": "plugin.inspection.of_arch",
    },
    "nn.linear": {
        "ACTIVATIONS": "nn.activations.ACTIVATIONS",
        "LayerNorm": "nn.norms.LayerNorm",
        "apex_layer_norm": "nn.norms.apex_layer_norm",
    },
    "nn.supernet": {"idle_parameters": "nn.supernet.off_path_parameters"},
    "plugin.loading": {
        "is_ours": "checkpoints.store.is_ours",
        "load_weights": "checkpoints.loading.load_weights",
    },
    "plugin.models": {
        "RISKY_POST_NORM_SUBLAYERS": "training.divergence.RISKY_POST_NORM_SUBLAYERS",
        "build_stack": "config.build.build_stack",
        "warn_of_post_norm": "training.divergence.warn_of_post_norm",
    },
    "plugin.task": {"open_data": "training.data.open_data"},
    "scoring.languages": {"base_language": "corpus.languages.base_language"},
    "startup.importer": {"mended_spec": "startup.importer.patched_spec"},
    "training.supernet": {"drop_idle_gradients": "training.supernet.drop_off_path_gradients"},
    "training.termination": {"with_shielded_workers": "compat.trainer.shield_data_workers"},
}


class _Alias:
    """Loads an old path by putting the present module under it."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{PACKAGE}.{self.target}")


class _WithOldNames(SourceFileLoader):
    """Loads a module as usual, and lets it find the names that have left it."""

    def exec_module(self, module: ModuleType) -> None:
        moved = NAMES[self.name.removeprefix(f"{PACKAGE}.")]

        def find(name: str) -> Any:
            if name not in moved:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            path, _, present = moved[name].rpartition(".")
            return getattr(importlib.import_module(f"{PACKAGE}.{path}"), present)

        super().exec_module(module)
        vars(module)["__getattr__"] = find


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != PACKAGE:
            return None
        if inner in MODULES:
            present = MODULES[inner]
            loader: Any = present and _Alias(present)
            return ModuleSpec(name, loader, is_package=present is None)
        if inner in NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
