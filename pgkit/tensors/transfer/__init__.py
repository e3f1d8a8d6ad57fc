"""Move shards between ranks: a pure plan, and the rounds that run it.

Each rank intersects its own shards with the other side's. It copies what it holds already, and
replicas share the sending of the rest, in rounds of at most one bucket.
"""
