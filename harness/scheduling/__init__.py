"""Schedulers: pure objects that choose the next action from a `SchedulerState`.

They touch no socket, process, clock or global random state.
"""
