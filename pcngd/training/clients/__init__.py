"""Data split over clients.

Start with `trainer`. In each round, `rounds` plans who trains on which examples, `stacked` or `sequential` takes the
clients' steps, `messages` carries their updates, and `server` adds them up and sends out the new model.
"""
