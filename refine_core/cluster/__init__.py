"""Jobs on a Kubernetes cluster. `chart` is a link to charts/refine-job, which so ships with it."""
