"""Reads a model's graph from transformers, as a file that the program takes with `--graph`.

    python -m layerdiff.graph MODEL -o FILE

docs/capture.md describes how. This package needs torch and transformers 5.20 or later.
"""
