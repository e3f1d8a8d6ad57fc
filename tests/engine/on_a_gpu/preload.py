"""Imported first by the forkserver, so that Megatron finds the library as if it were installed."""

from pgkit.emulation.engine import supply

supply.install()
