"""pgkit.reshard"""
