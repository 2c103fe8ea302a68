"""Settings of a job and of a machine, and the limits on input."""
