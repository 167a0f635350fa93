# Without the Prometheus Operator, what is under `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: qwen2vl
spec:
  groups:
    - name: qwen2vl
      rules:
        - alert: Qwen2VLUnreachable
          expr: up{job="qwen2vl"} == 0 or absent(up{job="qwen2vl"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: /metrics does not answer. Look at the head and the ingress pods.

        # An idle server with a minimum of zero has no replica either, but nobody is waiting for one.
        - alert: Qwen2VLNoModel
          expr: qwen2vl_model_replicas == 0 and max_over_time(qwen2vl_requests_open[5m]) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Requests are waiting, and no model replica has started. Look for pending or failing model pods.

        - alert: Qwen2VLRequestsFailing
          expr: |
            sum by (job) (rate(tgi_request_failure{err=~"unavailable|generation"}[5m]))
              / sum by (job) (rate(tgi_request_count[5m])) > 0.01
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: More than 1% of requests fail through no fault of their own.

        - alert: Qwen2VLOverloaded
          expr: |
            sum by (job) (rate(tgi_request_failure{err="overloaded"}[5m]))
              / sum by (job) (rate(tgi_request_count[5m])) > 0.01
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: More than 1% of requests get a 429. Raise max_replicas.

        - alert: Qwen2VLSlowFirstToken
          # 3 is the default of target_first_token_seconds.
          expr: |
            histogram_quantile(0.95, sum by (job, le) (rate(qwen2vl_time_to_first_token_seconds_bucket[5m]))) > 3
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of first tokens miss the target. Raise max_replicas, or look for pending pods.

        - alert: Qwen2VLPreempting
          expr: |
            sum by (job) (rate(qwen2vl_preemptions_total[5m])) / sum by (job) (rate(tgi_request_count[5m])) > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The KV cache keeps running out, so work is done twice. Add replicas or shards, or lower max_pixels.

        - alert: Qwen2VLReplicasDying
          # One loss, however many requests it moves, is out of the window before this fires.
          expr: sum by (job) (increase(qwen2vl_resumes_total[10m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Requests keep being resumed because their model replica was lost.

        # KubeRay has no metric for a new cluster that has failed. Such a cluster stays pending, like one without GPUs.
        - alert: Qwen2VLUpdateStuck
          expr: |
            kuberay_service_condition_upgrade_in_progress{namespace="qwen2vl", name="qwen2vl", condition="true"} == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: >-
              The new cluster has not taken over, and the old one still serves. Look for pending pods, and at
              pendingServiceStatus in the RayService's status.

        - alert: Qwen2VLUpdateFailed
          expr: qwen2vl_update_failed == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: >-
              An update in place has failed, so Serve neither heals nor scales the old replicas. Apply an overlay
              again, or correct the config. Serve's status gives the cause.
