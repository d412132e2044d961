"""The studies behind docs/results.md. Each is a short script over the runner."""
