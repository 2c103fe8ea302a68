apiVersion: v2
name: refine-platform
description: What Refine's jobs need in a namespace - a store, model servers, Prometheus and Grafana.
version: 0.2.0
appVersion: 0.2.0
