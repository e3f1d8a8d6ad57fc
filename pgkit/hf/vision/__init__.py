"""Load and export a multimodal model whole: its language model, and its vision tower."""
