"""A simulated GPU for the tests: real `cuda` tensors in host memory, and an NCCL made of gloo.

CONTRIBUTING.md says how to use it. Importing this package does not install it.
"""

import torch  # noqa: F401  # first, since under site/ this import installs the other modules
