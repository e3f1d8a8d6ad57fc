"""pgkit.witness"""
