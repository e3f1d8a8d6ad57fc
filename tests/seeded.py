"""torch seeds each process by chance. The server of ranks imports this, and each test calls it."""

import torch


def seed_torch():
    torch.default_generator.manual_seed(8191)  # no test's own seed, so draws differ from theirs


seed_torch()
