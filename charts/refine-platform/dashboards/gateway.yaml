uid: refine-gateway
title: "Refine: gateway"
selector: server
listedBy: refine_gateway_threshold
panels:
  - title: Share answered
    description: Far from the audit's, the questions are another mix than the guarantee is for.
    unit: percentunit
    queries:
      - expr: sum by (server) (rate(refine_gateway_decisions_total{outcome="answered", SELECTED}[$__rate_interval])) / sum by (server) (rate(refine_gateway_decisions_total{SELECTED}[$__rate_interval]))
        legend: "{{server}}"
      - expr: max by (server) (refine_gateway_audited_ratio{outcome="answered", SELECTED})
        legend: "{{server}} in the audit"
  - title: Share of unfamiliar questions
    description: They are declined without sampling.
    unit: percentunit
    queries:
      - expr: sum by (server) (rate(refine_gateway_decisions_total{outcome="unfamiliar_question", SELECTED}[$__rate_interval])) / sum by (server) (rate(refine_gateway_decisions_total{SELECTED}[$__rate_interval]))
        legend: "{{server}}"
      - expr: max by (server) (refine_gateway_unfamiliar_bound_ratio{SELECTED})
        legend: "{{server}} in the audit, at most"
  - title: Decisions
    unit: ops
    queries:
      - expr: sum by (server, outcome) (rate(refine_gateway_decisions_total{SELECTED}[$__rate_interval]))
        legend: "{{server}} {{outcome}}"
  - title: Calibrated confidence
    queries:
      - expr: histogram_quantile(0.5, sum by (server, le) (rate(refine_gateway_confidence_bucket{SELECTED}[$__rate_interval])))
        legend: "{{server}} median"
      - expr: max by (server) (refine_gateway_threshold{SELECTED})
        legend: "{{server}} threshold"
  - title: Time of a reply, 95th percentile
    unit: s
    queries:
      - expr: histogram_quantile(0.95, sum by (server, le) (rate(refine_gateway_reply_seconds_bucket{SELECTED}[$__rate_interval])))
        legend: "{{server}}"
  - title: Choices that wait or are being sampled
    description: A replica refuses requests once it has eight batches of them.
    queries:
      - expr: sum by (server) (refine_gateway_open_choices{SELECTED})
        legend: "{{server}}"
  - title: Certified error among answers
    type: stat
    unit: percentunit
    queries:
      - expr: max by (server) (refine_gateway_max_error_ratio{SELECTED})
        legend: "{{server}}"
  - title: Alerts
    type: stat
    queries:
      - expr: count by (server, alertname) (ALERTS{SELECTED, alertstate="firing"}) or label_replace(vector(0), "alertname", "alerts", "", "") unless on () ALERTS{SELECTED, alertstate="firing"}
        legend: "{{server}} {{alertname}}"
