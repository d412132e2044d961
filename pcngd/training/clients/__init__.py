"""Data split over clients."""
