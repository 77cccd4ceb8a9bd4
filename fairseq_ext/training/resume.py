"""Loading a checkpoint into a trainer, such that a resumed run equals an unbroken one."""

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from fairseq_ext.checkpoints import store
from fairseq_ext.compat.checkpoints import require_task_symbols
from fairseq_ext.config.architecture import architecture_of, growing_flags, require_same_architecture
from fairseq_ext.config.format import kind_of
from fairseq_ext.config.provenance import require_extensions
from fairseq_ext.training import budget, precision
from fairseq_ext.training.settings import (
    ALL_DATA,
    LANGUAGE_TAGS,
    PAIRS,
    TRAINING_DATA,
    VALIDATION_DATA,
    data_settings,
    differences,
    settings_of,
)
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
Layout = tuple[int, int]  # The number of ranks, and the number of batches in an epoch.
_DIRECTION = ("--source-lang", "--target-lang", PAIRS, LANGUAGE_TAGS)
# With a change in the first, the position in the data means nothing; in the second, the best score so far.
_TRAINING = (TRAINING_DATA, "--train-subset", *_DIRECTION)
_VALIDATION = (VALIDATION_DATA, "--valid-subset", "--best-checkpoint-metric", *_DIRECTION)


def load(trainer: Any, path: Path, reset_optimizer: bool, fairseq_load: Callable[[], Any]) -> Any:
    """Check a checkpoint against the run, let fairseq load it, and restore what fairseq leaves out."""
    if 0 < trainer.count_ranks(path.is_file()) < trainer.data_parallel_world_size:  # fairseq would hang.
        raise UserError(f"only some ranks see {path}; keep it on a file system that all machines share")
    if not path.is_file():
        return fairseq_load()
    checkpoint, resumption = store.load(path), trainer.resumption
    require_task_symbols(checkpoint, trainer.task)
    require_extensions(checkpoint.model_flags.get("extensions", {}), path, presets=True)
    _require_architecture(checkpoint, trainer.cfg.model)
    changes = resumption.prepare(checkpoint, reset_optimizer)
    ema = trainer.cfg.ema
    # fairseq would start a missing moving average from weights that it has just deleted.
    store_ema, ema.store_ema = ema.store_ema, ema.store_ema and _has_moving_average(checkpoint)
    try:
        extra_state = fairseq_load()
    except Exception as error:
        # For another model fairseq raises a bare Exception, and for another optimiser it asserts.
        if type(error) not in (Exception, AssertionError):
            raise
        if reset_optimizer:
            cause = str(error.__context__ or error).splitlines()[-1].strip()[:240]
            raise UserError(
                f"cannot start from the weights of {path}: {cause}; give its own --arch and flags"
            ) from None
        cause = changes or "it has another model, optimiser or criterion"
        raise UserError(f"cannot resume from {path}: {cause}; undo that or use a new --save-dir") from None
    finally:
        ema.store_ema = store_ema
    if not reset_optimizer:
        if changes:
            logger.warning("resuming with changes: %s", changes)
        resumption.restore(checkpoint, extra_state)
    return extra_state


def _has_moving_average(checkpoint: store.Checkpoint) -> bool:
    """Whether the checkpoint has an average to go on from. One that was kept in half precision is stale."""
    common = checkpoint.flags("common")
    return len(checkpoint.ema_weights) > bool(common.get("fp16") or common.get("bf16"))


def _has_subword_bleu(checkpoint: store.Checkpoint) -> bool:
    """Whether fairseq's own --eval-bleu counted the best score on subwords, which no BLEU on words would beat."""
    task = checkpoint.flags("task")
    on_subwords = not (task.get("eval_bleu_remove_bpe") or task.get("eval_tokenized_bleu"))
    by_bleu = checkpoint.flags("checkpoint").get("best_checkpoint_metric") == "bleu"
    return by_bleu and on_subwords and task.get("_name") == "translation"


def _require_architecture(checkpoint: store.Checkpoint, model: Any) -> None:
    stored, asked = checkpoint.model_flags, dict(vars(model) if isinstance(model, Namespace) else model)
    if bool(kind_of(asked)) == bool(checkpoint.kind):
        free = growing_flags(asked) if asked.get("grow_by") else ()
        require_same_architecture(stored, architecture_of(asked), checkpoint.path, free)
    elif kind_of(asked) or model._name.startswith("transformer"):
        fix = (
            f"give --arch {stored.get('arch')}" if checkpoint.kind else "convert it with `fairseq-ext import`"
        )
        raise UserError(f"{checkpoint.path} is a model of another kind than --arch {model._name}; {fix}")


class Resumption:
    """What every trainer adds to fairseq's resume: it notices other data, and refuses that in the same folder."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.settings = trainer, self._read_settings(trainer)
        self._new_training_data = self._new_validation = False

    def _read_settings(self, trainer: Any) -> dict[str, Any]:
        return data_settings(trainer.cfg)

    def save(self, checkpoint: store.Checkpoint) -> None:
        checkpoint.record.data_settings = self.settings

    def prepare(self, checkpoint: store.Checkpoint, reset_optimizer: bool) -> str:
        """Make the trainer fit the checkpoint before fairseq loads it. Returns the changed settings."""
        record = checkpoint.record
        before = record.training["settings"] if record.training else record.data_settings or {}
        if reset_optimizer:
            return ""
        changes = differences(before, self.settings)
        coarse = () if TRAINING_DATA in before else (ALL_DATA,)
        self._new_training_data = bool(changes.keys() & {*_TRAINING, *coarse})
        self._new_validation = bool(changes.keys() & {*_VALIDATION, *coarse})
        path, saving, described = checkpoint.path, self.trainer.cfg.checkpoint, "; ".join(changes.values())
        unannounced = (self._new_training_data and not saving.reset_dataloader) or (
            self._new_validation and not saving.reset_meters
        )
        if unannounced and path.parent.resolve() == Path(saving.save_dir).resolve():
            raise UserError(
                f"cannot resume from {path}: {described}; "
                f"undo that, or use a new --save-dir with --continue-once {path}"
            )
        self._new_validation |= TRAINING_DATA not in before and _has_subword_bleu(checkpoint)
        return described

    def restore(self, checkpoint: store.Checkpoint, extra_state: dict[str, Any]) -> None:
        """Restore the rest, after fairseq has loaded the checkpoint."""
        if self._new_training_data:
            extra_state["train_iterator"]["iterations_in_epoch"] = 0
        if self._new_validation:
            extra_state.pop("best", None)


class ExactResumption(Resumption):
    """The state of our trainer that fairseq does not save, and its way into a checkpoint and back."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.loaded_weights = self._keeps_optimizer = False
        self._inherited: dict[
            str, Any
        ] = {}  # An imported model's licence and decoding settings stay with it.
        self._saved_position: tuple[dict[str, Any], Layout] | None = None

    def _read_settings(self, trainer: Any) -> dict[str, Any]:
        return settings_of(trainer.cfg, trainer.data_parallel_world_size)

    def save(self, checkpoint: store.Checkpoint) -> None:
        trainer = self.trainer
        checkpoint.weights.update(precision.master_weights(trainer.get_model(), trainer.optimizer))
        checkpoint.record = dataclasses.replace(checkpoint.record, **self._inherited)
        checkpoint.record.reorderings = trainer.reordering.events
        checkpoint.record.training = {
            "settings": self.settings,
            "layout": self._layout(),
            "patience": dict(budget.patience()),
            "watch": dataclasses.asdict(trainer.guard.watch),
            "cpu_seconds": trainer.cpu_seconds,
            "scaler": precision.scaler_counters(trainer.optimizer),
            "rewound": trainer.growth.rewound,
        }
        trainer.growth.state_depth(checkpoint)

    def prepare(self, checkpoint: store.Checkpoint, reset_optimizer: bool) -> str:
        self.loaded_weights = True
        self._inherited = {"origin": checkpoint.record.origin, "generation": checkpoint.record.generation}
        self.trainer.growth.take_depth(checkpoint)
        self.trainer.reordering.events = list(checkpoint.record.reorderings)
        saved = None if reset_optimizer else checkpoint.record.training
        # Without the optimiser's state, fairseq counts the updates afresh.
        if saved and checkpoint.optimizer_state is not None:
            self.trainer.growth.rewound = saved.get("rewound", 0)
            self._keeps_optimizer = saved["settings"]["--optimizer"] == self.settings["--optimizer"]
        return super().prepare(checkpoint, reset_optimizer)

    def adapt_optimizer(self) -> None:
        """Let the optimiser that fairseq has just built for a checkpoint take a state from another precision."""
        if not self._keeps_optimizer:
            return
        trainer, self._keeps_optimizer = self.trainer, False
        optimizer, history = trainer.optimizer, trainer._optim_history[-1]
        other_class, load = history["optimizer_name"] != type(optimizer).__name__, optimizer.load_state_dict
        history["optimizer_name"] = type(optimizer).__name__

        def load_converted(state: dict[str, Any], overrides: Any = None) -> None:
            del optimizer.load_state_dict
            groups = [len(group["params"]) for group in state["param_groups"]]
            if len(groups) == 1 and (other_class or groups[0] != len(list(optimizer.params))):
                weights = chain(trainer.model.parameters(), trainer.criterion.parameters())
                shapes = [each.shape for each in weights if each.requires_grad]
                state = precision.converted(state, optimizer, shapes)
            load(state, overrides)

        optimizer.load_state_dict = load_converted

    def restore(self, checkpoint: store.Checkpoint, extra_state: dict[str, Any]) -> None:
        super().restore(checkpoint, extra_state)
        trainer, cfg, saved = self.trainer, self.trainer.cfg, checkpoint.record.training
        if not saved:
            return
        precision.restore(trainer.get_model(), trainer.optimizer, checkpoint.weights, saved.get("scaler", {}))
        if not self._new_training_data:
            trainer.guard.restore(saved["watch"])
        if not self._new_validation:
            budget.patience().update(saved["patience"])
        trainer.cpu_seconds = saved.get("cpu_seconds", 0.0)
        if trainer.data_parallel_world_size > 1:  # Otherwise each rank would read its own clock.
            trainer._cumulative_training_time = checkpoint.training_seconds
        position = None if cfg.checkpoint.reset_dataloader else extra_state["train_iterator"]
        if position and position["iterations_in_epoch"]:
            self._saved_position = position, saved["layout"]
        elif position and cfg.lr_scheduler._name == "reduce_lr_on_plateau":
            trainer.lr_step(position["epoch"] - 1, extra_state.get("val_loss"))  # fairseq saves before this.
        if budget.is_spent(trainer, position):
            logger.info("training had already finished, at update %d", trainer.get_num_updates())
            cfg.optimization.max_epoch = -1  # fairseq would make one more update before it looked.

    def adapt_position(self) -> None:
        """Convert the saved position to other ranks or batches, before fairseq skips ahead to it."""
        if not self._saved_position:
            return
        (position, layout), self._saved_position = self._saved_position, None
        steps, freqs = position["iterations_in_epoch"], self.trainer.cfg.optimization.update_freq
        update_freq = freqs[min(position["epoch"], len(freqs)) - 1]
        if layout != self._layout() or steps % update_freq:
            steps, effect = convert_position(steps, layout, self._layout(), update_freq)
            position["iterations_in_epoch"] = steps
            logger.warning("the ranks or batches have changed: %s", effect)

    def _layout(self) -> Layout:
        batches = self.trainer.epoch_itr
        return self.trainer.data_parallel_world_size, len(batches.frozen_batches) if batches else 0


def convert_position(steps: int, before: Layout, now: Layout, update_freq: int) -> tuple[int, str]:
    """Convert the number of batches that each rank has read to another layout, and describe the effect.

    The result is the start of an update, as from anywhere else fairseq miscounts the end of the epoch.
    """
    done = steps * before[0] * now[1] // before[1]
    converted = min(done, now[1] - 1) // (now[0] * update_freq) * update_freq
    if before[1] == now[1]:
        repeated = done - converted * now[0]
        return converted, f"{repeated} batches of this epoch are repeated and none is skipped"
    return converted, (
        f"the epoch continues at {converted * now[0] / now[1]:.0%} with other batches, so some of its "
        "sentences are repeated and others skipped"
    )
