"""`--short-first`: training begins with the shortest sentences, which shortens the early plateau of the loss.

With t rising from 0 to 1, each batch is drawn from the shortest 0.03 + 0.97 t^2 of the corpus's batches. This is a
competence-based curriculum (Platanios et al. 2019), with our own pace.
"""

from typing import Any

import numpy as np

from fairseq_ext.config.flags import ShortFirstConfig, read
from fairseq_ext.training.budget import share_spent
from fairseq_ext.training.passes import collated

FIRST_SHARE = 0.03


def admitted(trainer: Any) -> float:
    """The share of the batches that the next update may draw from. It is 1 by the end of the first epoch."""
    share, batches = read(ShortFirstConfig, trainer.cfg.model).short_first, trainer.epoch_itr
    if not share or batches is None or batches.epoch > 1:
        return 1.0
    epochs = batches.iterations_in_epoch * trainer.data_parallel_world_size / len(batches.frozen_batches)
    seconds = trainer.cumulative_training_time()
    spent = share_spent(trainer.cfg.optimization, trainer.get_num_updates(), seconds, epochs)
    return min(FIRST_SHARE + (1 - FIRST_SHARE) * max(spent / share, epochs) ** 2, 1.0)


def drawn(trainer: Any, count: int, share: float) -> list[Any]:
    """Draw this rank's batches from the first `share` of fairseq's, which are sorted by length.

    Each draw follows its place in the update, so any number of ranks makes the same update.
    """
    batches, ranks = trainer.epoch_itr, trainer.data_parallel_world_size
    generator = np.random.default_rng([trainer.cfg.common.seed, trainer.get_num_updates()])
    draws = generator.random((count, ranks))[:, trainer.data_parallel_rank]
    chosen = [batches.frozen_batches[int(draw * share * len(batches.frozen_batches))] for draw in draws]
    return [collated(batches, batch) for batch in chosen]
