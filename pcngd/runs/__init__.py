"""Settings, seed, run folder, checkpoints and dashboards."""
