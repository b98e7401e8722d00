"""``certify_mean``: bounds on the mean of an episode's total cost or return, or on the mean of its tail."""
