"""Diversity and correlation shift between two sides. See docs/shift.md.

Data flow: `sample` (balanced, in folds) → `classifiers` and `perceptron` (held-out predictions) → `stacking` (one
prediction) → `integrals` (the two shifts) → `estimate` (intervals, the detection limit and the noise floor).
The other files serve the command.
"""
