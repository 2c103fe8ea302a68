apiVersion: v2
name: refine-job
description: Runs one Refine job file as a PyTorchJob, a TrainJob or an Indexed Job.
version: 0.1.0
appVersion: 0.1.0
