"""Asynchronous GRPO beside our synchronous mode, with a tool whose delays have a long tail."""
