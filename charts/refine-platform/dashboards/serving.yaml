uid: refine-serving
title: "Refine: serving"
selector: server
listedBy: up
panels:
  - title: Replicas that answer
    queries:
      - expr: sum by (server) (up{SELECTED})
        legend: "{{server}}"
  - title: Requests
    description: The panels after this one need the engine vllm. A server that abstains also has the gateway dashboard.
    unit: reqps
    queries:
      - expr: sum by (server, status) (rate(http_requests_total{SELECTED}[$__rate_interval]))
        legend: "{{server}} {{status}}"
  - title: Running and waiting requests
    description: If none ever waits, raise the job's `concurrency` for this server.
    queries:
      - expr: sum by (server) (vllm:num_requests_running{SELECTED})
        legend: "{{server}} running"
      - expr: sum by (server) (vllm:num_requests_waiting{SELECTED})
        legend: "{{server}} waiting"
  - title: Tokens per second
    queries:
      - expr: sum by (server) (rate(vllm:generation_tokens_total{SELECTED}[$__rate_interval]))
        legend: "{{server}} written"
      - expr: sum by (server) (rate(vllm:prompt_tokens_total{SELECTED}[$__rate_interval]))
        legend: "{{server}} read"
  - title: Time to the first token, 95th percentile
    unit: s
    queries:
      - expr: histogram_quantile(0.95, sum by (server, le) (rate(vllm:time_to_first_token_seconds_bucket{SELECTED}[$__rate_interval])))
        legend: "{{server}}"
  - title: Time of a request, 95th percentile
    unit: s
    queries:
      - expr: histogram_quantile(0.95, sum by (server, le) (rate(vllm:e2e_request_latency_seconds_bucket{SELECTED}[$__rate_interval])))
        legend: "{{server}}"
  - title: KV cache in use
    unit: percentunit
    queries:
      - expr: max by (server) (vllm:kv_cache_usage_perc{SELECTED})
        legend: "{{server}}"
  - title: Preempted requests
    description: Work that is done twice, since the KV cache was full.
    unit: reqps
    queries:
      - expr: sum by (server) (rate(vllm:num_preemptions_total{SELECTED}[$__rate_interval]))
        legend: "{{server}}"
  - title: Why answers ended
    description: "`length` means that an answer was cut off."
    unit: reqps
    queries:
      - expr: sum by (server, finished_reason) (rate(vllm:request_success_total{SELECTED}[$__rate_interval]))
        legend: "{{server}} {{finished_reason}}"
