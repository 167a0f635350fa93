# For `promtool test rules`, which scripts/check_k8s.py runs beside the rules. Each case lists every alert that fires.
rule_files: [rules.yaml]
tests:
  - name: a healthy server with careless clients, which lost one replica
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x40}
      - {series: 'qwen2vl_model_replicas{job="qwen2vl"}', values: 2+0x40}
      - {series: 'qwen2vl_requests_open{job="qwen2vl"}', values: 9+0x40}
      - {series: 'tgi_request_count{job="qwen2vl"}', values: 0+1000x40}
      - {series: 'tgi_request_failure{job="qwen2vl", err="validation"}', values: 0+300x40}
      - {series: 'tgi_request_failure{job="qwen2vl", err="generation"}', values: 0+5x40}
      - {series: 'tgi_request_failure{job="qwen2vl", err="overloaded"}', values: 0+5x40}
      - {series: 'qwen2vl_preemptions_total{job="qwen2vl"}', values: 0+10x40}
      - {series: 'qwen2vl_resumes_total{job="qwen2vl"}', values: 0+0x2 100+0x37}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="3"}', values: 0+990x40}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="10"}', values: 0+1000x40}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="+Inf"}', values: 0+1000x40}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 40m, exp_samples: []}

  - name: an idle server that has scaled to zero
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x40}
      - {series: 'qwen2vl_model_replicas{job="qwen2vl"}', values: 0+0x40}
      - {series: 'qwen2vl_requests_open{job="qwen2vl"}', values: 0+0x40}
      - {series: 'tgi_request_count{job="qwen2vl"}', values: 7+0x40}
      - {series: 'tgi_request_failure{job="qwen2vl", err="generation"}', values: 7+0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: a server that Prometheus does not scrape
    interval: 1m
    input_series:
      - {series: 'up{job="another"}', values: 1+0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="Qwen2VLUnreachable"}', value: 1}]}

  - name: a model that does not start
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x20}
      - {series: 'qwen2vl_model_replicas{job="qwen2vl"}', values: 0+0x20}
      - {series: 'qwen2vl_requests_open{job="qwen2vl"}', values: 3+0x20}
      - {series: 'tgi_request_count{job="qwen2vl"}', values: 0+10x20}
      - {series: 'tgi_request_failure{job="qwen2vl", err="unavailable"}', values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="Qwen2VLNoModel"}', value: 1}
          - {labels: '{alertname="Qwen2VLRequestsFailing"}', value: 1}

  - name: too few replicas, which keep dying
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x40}
      - {series: 'tgi_request_count{job="qwen2vl"}', values: 0+1000x40}
      - {series: 'tgi_request_failure{job="qwen2vl", err="overloaded"}', values: 0+20x40}
      - {series: 'qwen2vl_preemptions_total{job="qwen2vl"}', values: 0+100x40}
      - {series: 'qwen2vl_resumes_total{job="qwen2vl"}', values: 0+1x40}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="3"}', values: 0+900x40}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="10"}', values: 0+1000x40}
      - {series: 'qwen2vl_time_to_first_token_seconds_bucket{job="qwen2vl", le="+Inf"}', values: 0+1000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="Qwen2VLOverloaded"}', value: 1}
          - {labels: '{alertname="Qwen2VLSlowFirstToken"}', value: 1}
          - {labels: '{alertname="Qwen2VLPreempting"}', value: 1}
          - {labels: '{alertname="Qwen2VLReplicasDying"}', value: 1}

  # KubeRay's series is always 1, and the state is in its label `condition`.
  - name: an update that takes twenty minutes, while another service's is stuck
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x40}
      - {series: 'qwen2vl_update_failed{job="qwen2vl"}', values: 0+0x40}
      - series: &updating >-
          kuberay_service_condition_upgrade_in_progress{namespace="qwen2vl", name="qwen2vl", condition="true"}
        values: 1+0x20 stale
      - series: kuberay_service_condition_upgrade_in_progress{namespace="qwen2vl", name="qwen2vl", condition="false"}
        values: _x20 1+0x40
      - series: kuberay_service_condition_upgrade_in_progress{namespace="other", name="qwen2vl", condition="true"}
        values: 1+0x40
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname=~"Qwen2VLUpdate.*"})', eval_time: 55m, exp_samples: []}

  - name: a new cluster that never takes over
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x40}
      - {series: *updating, values: 1+0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="Qwen2VLUpdateStuck"}', value: 1}]}

  - name: an update in place that fails, and is corrected
    interval: 1m
    input_series:
      - {series: 'up{job="qwen2vl"}', values: 1+0x20}
      - {series: 'qwen2vl_update_failed{job="qwen2vl"}', values: 0+0x4 1+0x9 0+0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="Qwen2VLUpdateFailed"}', value: 1}]}
      - {expr: *firing, eval_time: 20m, exp_samples: []}
