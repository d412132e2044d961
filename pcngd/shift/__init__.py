"""Diversity and correlation shift between two sides. See docs/shift.md.

Data flow: `sample` (balanced, in folds) → `learners` and `network` (held-out opinions) → `blend` (one opinion) →
`readings` (the two integrals) → `estimate` (intervals and the noise floor). The other files serve the command.
"""
