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
