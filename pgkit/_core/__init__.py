"""What features share. It is private to pgkit, and docs/architecture.md describes it."""
