"""`<stage>/checkpoints/step-N/`: a checkpoint counts once its manifest is stored, which is last."""
