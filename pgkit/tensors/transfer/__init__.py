"""Move shards between ranks: a pure plan, and the rounds that run it."""
