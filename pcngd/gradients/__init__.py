"""The gradient of each group of a batch. This package knows torch alone."""
