"""`make gpu-check`: whether Refine works on this machine's GPU, with nothing to download."""
