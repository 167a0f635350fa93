# One target. Each ingress reports the sums of the whole application, so a ServiceMonitor or a PodMonitor, which
# scrape every pod, would count everything once for each ingress.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: qwen2vl
spec:
  scrapeInterval: 15s
  staticConfigs:
    - targets: [qwen2vl.qwen2vl.svc:8000]
  relabelings:
    - {action: replace, targetLabel: job, replacement: qwen2vl}
---
# KubeRay's operator, which says whether an update is in progress. Its Helm chart sets up no scraping by default.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: qwen2vl-kuberay
spec:
  scrapeInterval: 30s
  staticConfigs:
    - targets: [kuberay-operator.kuberay-system.svc:8080]
  metricRelabelings:
    - {action: keep, sourceLabels: [__name__], regex: kuberay_service_.*}
