# serve run configs/qwen2vl.yaml
#
# Qwen2-VL-2B on all the GPUs of this machine, or on its CPU if it has none.
# docs/configuration.md lists what `args` takes. Environment variables, such as MODEL_ID, override it.

http_options:
  host: 127.0.0.1  # 0.0.0.0 to serve other machines
  port: 8000

controller_options:
  runtime_env:
    # Or a frozen replica would hold its GPU and its streams for the whole graceful timeout.
    env_vars: {RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"}

applications:
  - name: qwen2vl
    import_path: deployments.app:build
    args:
      model_id: Qwen/Qwen2-VL-2B-Instruct
