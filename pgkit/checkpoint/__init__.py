"""pgkit.checkpoint"""
