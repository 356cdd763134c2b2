"""The ways to run a recurrence: a plain reference, and kernels for CPUs and for accelerators."""
