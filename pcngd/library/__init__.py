"""The calls for a training loop of your own. They need torch and numpy alone."""
