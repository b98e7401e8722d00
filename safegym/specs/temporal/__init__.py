"""``Spec``: requirements in bounded temporal logic, from their text to their monitor."""
