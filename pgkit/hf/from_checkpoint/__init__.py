"""The work of `pgkit export`: a checkpoint becomes Hugging Face files, in one process."""
