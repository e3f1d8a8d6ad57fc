"""pgkit.recovery"""
