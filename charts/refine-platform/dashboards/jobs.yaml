uid: refine-jobs
title: "Refine: jobs and store"
selector: run
listedBy: refine_job_state
panels:
  - title: State
    description: As `refine status` gives it. A cancelled job has none.
    queries:
      - expr: max by (run, state) (refine_job_state{SELECTED}) == 1
        legend: "{{run}} {{state}}"
  - title: Pods and GPUs held
    queries:
      - expr: max by (run) (refine_job_pods{SELECTED})
        legend: "{{run}} pods"
      - expr: max by (run) (refine_job_gpus{SELECTED})
        legend: "{{run}} GPUs"
  - title: GPU utilisation
    description: The mean over the ranks.
    unit: percentunit
    queries:
      - expr: avg by (run) (refine_gpu_utilization_ratio{SELECTED})
        legend: "{{run}}"
  - title: Restarts in a row that stored nothing
    description: The job fails once they exceed its maxRestarts.
    queries:
      - expr: max by (run) (refine_job_vain_starts{SELECTED})
        legend: "{{run}}"
  - title: Time since the last start and the last work
    unit: s
    queries:
      - expr: time() - max by (run) (refine_start_timestamp_seconds{SELECTED})
        legend: "{{run}} start"
      - expr: time() - max by (run) (refine_progress_timestamp_seconds{SELECTED})
        legend: "{{run}} work"
  - title: Alerts
    description: Of the chosen jobs, and of the platform itself.
    type: stat
    queries:
      - expr: count by (run, alertname) (ALERTS{SELECTED, alertstate="firing", alertname=~"Refine.*"})
        legend: "{{run}} {{alertname}}"
      - expr: count by (component, server, alertname) (ALERTS{NAMESPACE, run="", alertstate="firing", alertname=~"Refine.*"})
        legend: "{{component}} {{server}} {{alertname}}"
  - title: The store's volume
    description: An outside S3 has no figures here.
    unit: bytes
    queries:
      - expr: max by (namespace, platform) (refine_store_size_bytes{NAMESPACE} - refine_store_free_bytes{NAMESPACE})
        legend: "{{namespace}} {{platform}} used"
      - expr: max by (namespace, platform) (refine_store_size_bytes{NAMESPACE})
        legend: "{{namespace}} {{platform}} size"
