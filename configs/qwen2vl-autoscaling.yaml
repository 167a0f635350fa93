# serve run configs/qwen2vl-autoscaling.yaml
#
# One to four copies of Qwen2-VL-2B, on a GPU each. docs/scaling.md explains the policy.

http_options:
  host: 127.0.0.1  # 0.0.0.0 to serve other machines
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Or a frozen replica would hold its GPU and its streams for the whole graceful timeout.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # For Java's HTTP client, and for errors in JSON when no ingress answers.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.set_up
      # Less CPU for each request and at rest: see docs/configuration.md.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"

applications:
  - name: qwen2vl
    import_path: deployments.app:build
    args:
      model_id: Qwen/Qwen2-VL-2B-Instruct
      device: cuda
      num_shard: 1
      min_replicas: 1
      max_replicas: 4
      target_first_token_seconds: 3
