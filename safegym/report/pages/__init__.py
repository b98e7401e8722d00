"""The HTML page of each kind of result.

``page`` defines the parts of a page and renders them, and ``terms`` explains the words that pages use.
``certificates``, ``estimates``, ``means`` and ``finite_mdp`` each build the pages of one kind of result.
"""
