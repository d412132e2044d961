"""Data split over domains."""
