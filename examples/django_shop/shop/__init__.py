"""A shop that stores an order and charges for it in a task. The variable BUG selects a bug.

lost-task      Nothing enqueues the task again if the server dies between commit and enqueue.
early-task     The task is enqueued before the commit, so it may charge for no order.
double-charge  Each attempt to charge has a new idempotency key.
"""
