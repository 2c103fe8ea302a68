apiVersion: v2
name: refine-job
description: Runs one Refine job file as a PyTorchJob, a TrainJob or an Indexed Job.
version: 0.2.0
appVersion: 0.2.0
