"""Per-class normalisation inside other trainers: a module for each."""
