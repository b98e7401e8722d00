"""``agreement``: how often the actions of two agents differ, on the states that each of them visits."""
