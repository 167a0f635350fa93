"""The sampler and its kernels, on logits that a test makes up."""

import numpy as np
import torch

from engine.checkpoint.files import Checkpoint
from engine.kernels.contract import SAMPLING_ROW
from engine.kernels.torch.sampling import sample
from engine.runtime.constraints import Constraints
from engine.runtime.sampler import Sampler
from engine.types import Limits, NewRequest


def sampling_rows(temperature, top_p, top_k, seed, position, min_p=0):
    """Each is a value for every row, or one for all."""
    return np.array(list(np.broadcast(temperature, top_p, top_k, seed, position, min_p)), SAMPLING_ROW)


def sample_once(folder, spec, rules, logits):
    """`rules` has each row's, by request id."""
    sampler = Sampler(
        Constraints(Checkpoint(str(folder)), spec), Limits(9, 10, 10, len(rules), 1, 16), torch.device("cpu")
    )
    sampler.update(
        [],
        [
            NewRequest(name, rules[name], np.zeros(1, np.int32), [], request_index)
            for request_index, name in enumerate(rules)
        ],
    )
    chunks = np.array([(request_index, 0, 1, True) for request_index in range(len(rules))], np.int32)
    return sampler.sample(sample, logits, chunks, {}).result()
