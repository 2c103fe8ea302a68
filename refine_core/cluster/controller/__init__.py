"""The platform's controller: it fails jobs that hold GPUs in vain, and exports every job's state.

No launcher can do that. Kubeflow's operator restarts without limit, a Job counts the restarts of a
healthy run too, and neither minds a pod that never starts.
"""
