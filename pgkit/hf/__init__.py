"""pgkit.hf"""
