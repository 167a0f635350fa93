apiVersion: ray.io/v1
kind: RayService
metadata:
  name: qwen2vl
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options:
      runtime_env:
        env_vars:
          # Or a frozen replica would hold its pod and its streams for the whole graceful timeout.
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
          # For Java's HTTP client, and for errors in JSON when no ingress answers.
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.set_up
          # Less CPU for each request: see docs/configuration.md.
          RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
    applications:
      - name: qwen2vl
        import_path: deployments.app:build
        args:  # docs/configuration.md lists them
          model_id: /opt/qwen2vl/demo-model
          device: cpu
          dtype: float32
          num_shard: 1
          cpus_per_shard: 1
          max_batch_total_tokens: 16384
          min_replicas: 1
          max_replicas: 3
          # Small budgets, to fit the ingress pod's memory.
          max_held_bytes: 384 MiB
          max_decoding_bytes: 256 MiB
          max_cached_pixel_bytes: 64 MiB
          max_render_bytes: 256 MiB
          max_render_processes: 1
          previous_server_url: http://qwen2vl.qwen2vl.svc:8000  # an update starts with as many replicas as are running
          graceful_termination_timeout: 120
          json_output: true
        deployments:
          - name: Ingress
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
            max_surge_percent: 100
          - name: Scheduler
            placement_group_strategy: STRICT_PACK  # all of a replica in one pod
            max_surge_percent: 100
