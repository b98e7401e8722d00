"""The safety function of the policy that ran, regressed on its own episodes."""
