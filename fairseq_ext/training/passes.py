"""How a rank's batches become forward passes: each alone, or packed and joined as `nn.packing` describes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from fairseq import utils

from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.utils.defaults import PAD

_SEED_STRIDE = 10_000_019  # This is more than any run's updates, which fairseq adds to the seed.
_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}  # A task that gives more may need them in rows.


def packs(cfg: Any, model: Any) -> bool:
    """Whether a CPU trains this model on packed sentences. Only the fused criterion has `join_batches`."""
    criterion = cfg.criterion
    if not (hasattr(criterion, "join_batches") and getattr(model, "packs", False)):
        return False
    needs_rows = criterion.report_accuracy or str(criterion.consistency) == "simcut"
    return not needs_rows and model.decoder.output_projection is not None


def joins(cfg: Any, model: Any) -> bool:
    """Whether batches can share a pass. Every random draw must then follow the token, and not the pass."""
    if not packs(cfg, model):
        return False
    for side in (getattr(model, name) for name in TWO_STACKS):
        config = side.stack.config
        delight = config.delight.dropout and "d" in "".join(config.layers)
        if config.attention_dropout or config.dlcl.history_dropout or delight or side.embed.unit:
            return False
    return True


def collated(batches: Any, indices: Iterable[int]) -> Any:
    """Build one batch of an epoch's iterator, outside its order."""
    return batches.collate_fn([batches.dataset[index] for index in indices])


def as_pass(batches: dict[int, Any]) -> dict[str, Any]:
    """Return one sample that asks the criterion to pack these batches. The keys are their places in the update."""
    return next(iter(batches.values())) | {"packed_batches": batches}


def can_pack(sample: Any) -> bool:
    return isinstance(sample, dict) and sample.get("net_input", {}).keys() == _INPUTS


class Passes(list[Any]):
    """One rank's share of an update. A batch's dropout follows its place in the update, whichever rank has it."""

    def __init__(self, samples: list[Any], trainer: Any) -> None:
        # At the end of an epoch fairseq would not count a rank's real batches if a filler follows them.
        real = (samples if trainer.is_fsdp else [sample for sample in samples if sample]) or samples[:1]
        places = [
            index * trainer.data_parallel_world_size + trainer.data_parallel_rank
            for index in range(len(real))
        ]
        if trainer.packs and all(map(can_pack, real)):
            size, numbered = trainer.batches_per_pass, list(zip(places, real, strict=True))
            real = [as_pass(dict(numbered[start : start + size])) for start in range(0, len(real), size)]
            if trainer.joins:  # The places then reach the masks through the packing.
                places = [0] * len(real)
        super().__init__(real)
        self.places, self.seed = places, trainer.cfg.common.seed + trainer.get_num_updates()

    def __iter__(self) -> Iterator[Any]:
        for index, (place, sample) in enumerate(zip(self.places, super().__iter__(), strict=True)):
            if index or place:  # fairseq has seeded the first.
                utils.set_torch_seed(self.seed + place * _SEED_STRIDE)
            yield sample


def with_padding_facts(sample: dict[str, Any]) -> dict[str, Any]:
    """Add to a batch on the CPU what the model and the loss would otherwise read back from the GPU."""
    inputs, target = sample.get("net_input", {}), sample.get("target")
    if (
        "real_targets" in sample
        or "prev_output_tokens" not in inputs
        or not isinstance(target, torch.Tensor)
        or target.device.type != "cpu"
    ):
        return sample
    real = torch.from_numpy(np.flatnonzero(target.numpy() != PAD))
    padded = bool((inputs["src_tokens"].numpy() == PAD).any())
    return sample | {"net_input": inputs | {"src_padded": padded}, "real_targets": real}
