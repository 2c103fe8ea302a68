"""Scripts that run in the sandbox. They import only the standard library."""
