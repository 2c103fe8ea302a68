"""The training methods. Each is a job class and a function from the job to its stages."""
