"""A run's life: checking its settings, opening its folder, resuming, measuring when due, saving and showing."""
