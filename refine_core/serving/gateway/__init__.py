"""`refine serve RUN --abstain`: a server that answers only where the audit's guarantee holds."""
