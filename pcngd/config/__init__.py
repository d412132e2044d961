"""Declaring and checking options. Nothing here needs torch, so that `--help` and most refusals are quick."""
