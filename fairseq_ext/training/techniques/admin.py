"""`--admin-init profile`: Admin's skip weights are measured on one batch before the first update."""

import contextlib
from typing import Any

from fairseq import utils

from fairseq_ext.nn.connections.admin import Admin
from fairseq_ext.nn.models import Model
from fairseq_ext.training import memory, passes, precision


def profile(trainer: Any) -> None:
    """Set the skip weights. Every rank takes the same batch and seed, and so gets the same ones."""
    model, batches = trainer.get_model(), trainer.epoch_itr
    stacks = model.stacks().values() if isinstance(model, Model) else ()
    found = [each.connection for each in stacks if each.config.admin_init == "profile"]
    if not (connections := [each for each in found if isinstance(each, Admin)]):
        return
    middle = batches.frozen_batches[len(batches.frozen_batches) // 2]  # They are sorted by length.
    sample, _ = trainer._prepare_sample(passes.collated(batches, middle))
    utils.set_torch_seed(trainer.cfg.common.seed)
    with contextlib.ExitStack() as stack, memory.without_layerdrop(model):
        for connection in connections:
            stack.enter_context(connection.profiling())
        trainer.criterion(model.train(), sample)
    omegas = {
        name: weight for name, weight in model.state_dict().items() if name.endswith(".connection.omega")
    }
    precision.restore(model, trainer.optimizer, omegas, {})
