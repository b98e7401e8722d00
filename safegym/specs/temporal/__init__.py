"""``Spec``: requirements in bounded temporal logic, from their text to their monitor.

Text is parsed to a tree (``formula``), reduced to five core operators over signals (``lowering``, ``core``), and then
monitored online (``building``, ``obligations``, ``overlapping``, ``monitor``) or evaluated on stored traces
(``robustness``, ``review``). A *signal* is a condition with no temporal operator. An *obligation* is a subformula that
must hold from some step, and that the steps so far have neither met nor violated.
"""
