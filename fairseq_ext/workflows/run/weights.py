"""Choosing the weights of model.pt: the average of the last checkpoints, or the best one if that beats it.

In fine-tuning, the model that training began with must be beaten too.
"""

import contextlib
import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, utils
from fairseq.logging import metrics

from fairseq_ext.checkpoints import average, store
from fairseq_ext.checkpoints.multilingual import PAIR_LOSS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.run.flags import KEPT_CHECKPOINTS
from fairseq_ext.workflows.run.plan import Plan
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
AVERAGED_SHARE = 0.1  # By default, only checkpoints from this last share of the updates are averaged.
CLOSE_SHARE = 0.01  # Losses that differ by less than this share say little about BLEU.
CHANCE_SHARE = 0.97  # A model whose loss is above this share of a uniform guess's has learned nothing.
FEWEST_JUDGED = 20  # A run of fewer updates only tries the commands, and need not learn.


class LearnedNothing(UserError):
    """Training ended with a model that is no better than chance."""


def candidates(request: Request, updates: int) -> list[average.Saved]:
    """The checkpoints of a run that ended at `updates`, since its last growth or reordering."""
    # A killed attempt may have left a checkpoint from beyond the point where time ran out for this one.
    found = [saved for saved in average.find(request.checkpoints) if saved.updates <= updates]
    return [
        each for each in found if (each.reorderings, each.depths) == (found[-1].reorderings, found[-1].depths)
    ]


def choose_checkpoints(request: Request, found: list[average.Saved]) -> list[average.Saved]:
    """The candidates to average."""
    if request.average_epochs:  # The last one counts too, since a budget may end within an epoch.
        ends = {store.load(path).updates for path in request.checkpoints.glob("checkpoint[0-9]*.pt")}
        found = [saved for saved in found if saved.updates in ends or saved is found[-1]]
    count = request.average_best or request.average_last
    if count is None:
        found = [saved for saved in found if saved.updates >= (1 - AVERAGED_SHARE) * found[-1].updates]
    chosen = average.choose(found, count or KEPT_CHECKPOINTS, best=bool(request.average_best))
    if not chosen:
        raise UserError(f"{request.checkpoints} holds no validated checkpoint; use --average-last")
    if count and len(chosen) < count:
        logger.warning("warning: only %d of the %d checkpoints to average were saved", len(chosen), count)
    return chosen


def validate(plan: Plan, path: Path, bleu: bool) -> dict[str, float]:
    """fairseq's statistics of a model on the first validation set, in float32.

    They always include `nll_loss`, the bits a token without label smoothing, and `chance`, that of a uniform guess.
    """
    overrides = {"data": str(plan.request.data.absolute()), "eval_bleu": bleu}
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], overrides)
    subset, device = cfg.dataset.valid_subset.split(",")[0], plan.machine.device
    criterion = task.build_criterion(cfg.criterion).to(device).eval()
    task.load_dataset(subset)
    batches = task.get_batch_iterator(
        task.dataset(subset),
        max_tokens=cfg.dataset.max_tokens_valid,
        max_sentences=cfg.dataset.batch_size_valid,
        max_positions=utils.resolve_max_positions(task.max_positions(), model.max_positions()),
        ignore_invalid_inputs=True,
    ).next_epoch_itr(shuffle=False)
    model.to(device)
    logs = [
        task.valid_step(utils.apply_to_sample(lambda x: x.to(device), batch), model, criterion)[2]
        for batch in batches
    ]
    with metrics.aggregate(new_root=True) as aggregate:
        task.reduce_metrics(logs, criterion)
    stats = {name: float(value) for name, value in aggregate.get_smoothed_values().items()}
    return {"nll_loss": stats["loss"], "chance": math.log2(len(task.target_dictionary))} | stats


def _save_average(plan: Plan, chosen: list[average.Saved], ema: bool, path: Path) -> None:
    logger.info("taking the weights of %s", ", ".join(map(str, chosen)))
    model = average.average([saved.path for saved in chosen], ema)
    if plan.languages and not plan.pairs:
        data = plan.data()
        model.codecs = [data.source_codec, data.target_codec]
    # A shortlist depends on the data alone, so the earlier model's still holds.
    with contextlib.suppress(UserError):  # There may be no earlier model, or a damaged one.
        model.record.shortlist = store.load(plan.request.model).record.shortlist
    model.save(path)


def _require_whole_method(plan: Plan, last: store.Checkpoint) -> None:
    """Refuse a run whose time or patience ended before a growth or a reordering, as it is not the model asked for."""
    ended = f"training ended at update {last.updates:,}"
    if (at := max(plan.settings.get("--aeiu-order-at") or [0])) >= last.updates:
        raise UserError(f"{ended}, before --aeiu-order-at {at}; train longer, or lower that in another --out")
    for side in ("encoder", "decoder") if plan.settings.get("--grow-by") else ():
        depth, wanted = last.model_flags.get(f"{side}_layers", 0), plan.settings.get(f"--{side}-layers", 0)
        if depth < wanted:
            raise UserError(
                f"{ended}, with {depth} of the {side}'s {wanted} layers; train longer, or grow earlier in another --out"
            )


def _validation_bleu(plan: Plan, ours: Path, theirs: Path) -> tuple[float, float]:
    first, second = (validate(plan, each, bleu=True).get("bleu", 0.0) for each in (ours, theirs))
    return first, second


def _wins_close_call(plan: Plan, path: Path, loss: float, best: average.Saved) -> bool:
    """Whether the average in `path`, whose loss is only a little above the best, has the higher validation BLEU."""
    is_close = not best.maximize and best.score is not None and loss < (1 + CLOSE_SHARE) * best.score
    decodes = plan.request.tested and plan.languages and not plan.pairs
    if not (is_close and decodes and best.updates >= FEWEST_JUDGED):
        return False
    ours, theirs = _validation_bleu(plan, path, best.path)
    logger.info("validation BLEU: %.2f, and %.2f for the best checkpoint", ours, theirs)
    return ours > theirs


def _holds(ours: float, theirs: float, maximize: bool) -> bool:
    """Whether a score is at least as good as another. NaN is not."""
    return ours >= theirs if maximize else ours <= theirs


def _save_start(plan: Plan, trained: Path, path: Path) -> bool:
    """Save the weights of --from as the run's model would be saved, unless the run changed the depth."""
    assert plan.request.start
    start, model = store.load(plan.request.start), store.load(trained)
    if start.weights.keys() != model.weights.keys():
        return False
    model.state |= {"model": start.weights, "optimizer_history": start.state["optimizer_history"]}
    kept = "length_ratio", "multi_sentence_share", "reorderings", "averaged"
    model.record = replace(model.record, **{name: getattr(start.record, name) for name in kept})
    model.save(path)
    return True


def _against_start(
    plan: Plan, path: Path, stats: dict[str, float], metric: str, maximize: bool, updates: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Put the model of --from in `path` if it validates better than the one there, whose statistics are `stats`.

    Returns the statistics of the model that `path` then holds, and what results.json says of the start.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        if not _save_start(plan, path, start := Path(folder, path.name)):
            return stats, {}
        theirs = validate(plan, start, metric == "bleu")
        judge, scores = metric, (stats[metric], theirs[metric])
        holds = _holds(*scores, maximize)
        # The loss also falls if a model merely hedges, and it does not see a model that has begun to repeat itself.
        judged = updates >= FEWEST_JUDGED or stats["nll_loss"] > theirs["nll_loss"]
        if holds and metric == "loss" and judged and not plan.pairs:
            judge, scores = "BLEU", _validation_bleu(plan, path, start)
            holds = _holds(*scores, maximize=True)
        logger.info("validation %s: %g, and %g before fine-tuning", judge, *scores)
        if not holds:
            start.replace(path)
            logger.warning(
                "warning: fine-tuning made the validation %s worse, so model.pt keeps the weights of %s; "
                "try a lower --lr than %g, or more data",
                *(judge, plan.request.start, plan.recipe.lr),
            )
    return stats if holds else theirs, {"validation": theirs[metric], "kept": not holds}


def write_model(plan: Plan, path: Path) -> dict[str, Any]:
    """Write the run's model to `path`, and return what results.json says of it."""
    request, last = plan.request, store.load(plan.request.last_checkpoint)
    if last.updates >= FEWEST_JUDGED:
        _require_whole_method(plan, last)
    found, metric = candidates(request, last.updates), last.flags("checkpoint")["best_checkpoint_metric"]
    best, named = average.choose(found, 1, best=True), request.average_last or request.average_best
    # A moving average is an average already.
    chosen = found[-1:] if plan.ema and not named else choose_checkpoints(request, found)
    _save_average(plan, chosen, plan.ema, path)
    stats, validation = validate(plan, path, metric == "bleu"), None
    score, maximize = best[0].score if best else None, found[-1].maximize
    if score is not None and (plan.ema or chosen != best):
        logger.info("validation %s: %s, and %s for the best checkpoint", metric, stats[metric], score)
        holds = _holds(stats[metric], score, maximize)
        if not (holds or named or _wins_close_call(plan, path, stats[metric], best[0])):
            _save_average(plan, chosen := best, False, path)
            stats = validate(plan, path, metric == "bleu")
    stats, start = (
        _against_start(plan, path, stats, metric, maximize, last.updates) if request.start else (stats, {})
    )
    if score is not None:
        validation = {
            "metric": metric,
            "model": stats[metric],
            "nll_loss": stats["nll_loss"],
            "best_checkpoint": score,
            "best_checkpoint_updates": best[0].updates,
        }
        if pairs := list(map("-".join, plan.pairs)):
            validation["pairs"] = {pair: stats.get(PAIR_LOSS + pair) for pair in pairs}
    if last.updates >= FEWEST_JUDGED and not stats["nll_loss"] < CHANCE_SHARE * stats["chance"]:
        raise LearnedNothing(
            f"the model learned nothing in {last.updates:,} updates: its validation loss is {stats['nll_loss']:.2f} "
            f"bits a token, and a uniform guess has {stats['chance']:.2f}; train longer, or change --lr or "
            "--warmup-updates in another --out"
        )
    return {
        "arch": plan.recipe.arch,
        "updates": last.updates,
        "averaged_updates": [] if start.get("kept") else [saved.updates for saved in chosen],
        "validation": validation,
        **({"start": start} if start else {}),
    }
