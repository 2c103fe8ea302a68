"""The Generator on each engine, chat rendering and reply parsing."""
