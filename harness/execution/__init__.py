"""The execution of one trial. The entry point is `trial.run_trial`.

Each piece of state has one owning class. Per-trial state is constructed for each trial, and nothing
below `Trial` receives the `Trial`. docs/architecture.md has the data flow and the state machine.
"""
