# For the Prometheus Operator and Grafana, as the chart kube-prometheus-stack installs them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qwen2vl
labels:
  - pairs:
      release: kube-prometheus-stack  # the name of your Helm release, by which its Prometheus finds these
resources:
  - scrape.yaml
  - alerts.yaml
configMapGenerator:
  - name: qwen2vl-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
