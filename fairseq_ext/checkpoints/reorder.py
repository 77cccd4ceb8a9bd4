"""AEIUOrder on a checkpoint, such that fairseq-train can continue from it."""

from pathlib import Path

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.ordering import optimizer_state
from fairseq_ext.ordering.aeiuorder import AeiuConfig, AeiuOrder
from fairseq_ext.utils.errors import UserError


def reorder_checkpoint(path: Path, config: AeiuConfig) -> store.Checkpoint:
    """The reordered state, with the event last in its record. The file is left as it is."""
    state = store.load(path)
    model = restore_model(state, path)
    extra, record = state.get("extra_state", {}), store.record(state)
    copies = [state["model"], *filter(None, (extra.get("ema"), extra.get("ema_fp32_params")))]
    if saved := state.get("last_optimizer_state"):
        if flag := optimizer_state.immovable_state(state["cfg"]):
            raise UserError(
                f"{path} was trained with {flag}, whose state cannot be moved; "
                "take the weights alone with `fairseq-ext average --last 1` and reorder those"
            )
        copies += optimizer_state.moments(model, saved)

    order = AeiuOrder(model.stacks(), config)
    event = order.plan(state["model"], store.updates(state))
    order.apply(event, copies)
    record["reorderings"] = [*store.reorderings(state), event]
    extra["val_loss"] = None  # it was that of other weights
    if "training" in record:  # the loss will jump, and that is no divergence
        record["training"]["watch"] = {}
    return state
