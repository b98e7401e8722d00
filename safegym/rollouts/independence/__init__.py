"""Making sure that the episodes of a run are independent."""
