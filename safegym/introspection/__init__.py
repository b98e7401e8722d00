"""Looking inside the user's objects: what they hold, whether it has changed, and how to put it back."""
