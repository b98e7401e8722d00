"""The search for failing episodes. It chooses their starts, so it finds examples and gives no bound."""
