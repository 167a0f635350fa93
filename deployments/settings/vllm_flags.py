"""The flags of `vllm serve` that are not settings here. Each works, is accepted with a notice, or is refused.

They are those of vLLM 0.32, and some older ones that published commands still have. `vllm_translation` applies them.
"""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["works", "notice", "refused"]


@dataclass(frozen=True)
class VllmFlag:
    outcome: Outcome
    reason: str
    takes: Literal["value", "values", "nothing"]
    harmless: tuple[str, ...]  # the values with which a refused flag asks for what this server does anyway


def _flags(outcome: Outcome, reason: str, flags: str) -> dict[str, VllmFlag]:
    """In `flags`, `name!` is a switch, `name...` takes several values, and `name=a|b` gives the harmless values."""
    table = {}
    for word in flags.split():
        name, _, harmless = word.partition("=")
        table[name.rstrip("!.").replace("-", "_")] = VllmFlag(
            outcome,
            reason,
            "nothing" if name.endswith("!") else "values" if name.endswith("...") else "value",
            tuple(filter(None, harmless.split("|"))),
        )
    return table


_WORKS = """
    model host tensor-parallel-size data-parallel-size enable-expert-parallel! max-model-len max-num-seqs
    max-num-batched-tokens gpu-memory-utilization device-memory-utilization enable-prefix-caching! enforce-eager!
    cudagraph-capture-sizes... quantization limit-mm-per-prompt media-io-kwargs speculative-config spec-method
    spec-tokens runner convert pooler-config generation-config lora-modules... allowed-origins otlp-traces-endpoint
    shutdown-timeout download-dir
"""

_NOTICES = {
    "Tool calls are always parsed, in the notation of the model's chat template.": """
        enable-auto-tool-choice! tool-call-parser tool-strict-level""",
    "With a tool_choice of none, the prompt never lists the tools.": "exclude-tools-when-tool-choice-none!",
    "Reasoning is always split from the answer, at the model's own tags.": """
        reasoning-parser enable-reasoning! reasoning-config anthropic-disabled-thinking-effort""",
    "Formats are always enforced by llguidance.": "structured-outputs-config guided-decoding-backend",
    "The template gets a message's parts in their order, in the form that it reads.": """
        chat-template-content-format interleave-mm-strings!""",
    "A request's own chat_template is refused.": "trust-request-chat-template!",
    "A request may always set mm_processor_kwargs.": "trust-request-mm-kwargs!",
    "A request without a seed gets a random one.": "seed use-fp64-gumbel!",
    "The scheduler always chunks prompts, plans ahead and goes by priority.": """
        enable-chunked-prefill! async-scheduling! scheduling-policy disable-chunked-mm-input! max-num-scheduled-tokens
        max-num-active-seqs long-prefill-token-threshold long-prefill-token-threshold-adaptive! watermark
        scheduler-reserve-full-isl! prefill-schedule-interval stream-interval num-scheduler-steps performance-mode""",
    "The server lays out its own KV cache and recurrent states.": """
        block-size prefix-caching-hash-algo prefix-cache-retention-interval prefix-match-unit kv-sharing-fast-prefill!
        swa-bounded-replay! disable-hybrid-kv-cache-manager! disable-sliding-window! mamba-cache-dtype mamba-block-size
        mamba-ssm-cache-dtype mamba-cache-mode enable-mamba-shared-prefix-checkpoint! replayssm-buffer-len
        use-replayssm! enable-mamba-cache-stochastic-rounding! mamba-cache-philox-rounds calculate-kv-scales!""",
    "The KV cache stays on the device, and a preempted request is computed again.": """
        swap-space kv-offloading-size kv-offloading-backend""",
    "The server chooses its own kernels. See --attention-backend and --cuda-graphs.": """
        compilation-config optimization-level attention-config kernel-config additional-config ir-op-priority
        moe-backend linear-backend mamba-backend mamba-ssu-algorithm gdn-prefill-backend kda-prefill-backend
        kda-decode-backend sparse-indexer-topk-backend enable-flashinfer-autotune! disable-cascade-attn! model-impl
        max-cudagraph-capture-size max-seq-len-to-capture mm-encoder-attn-backend mm-encoder-attn-dtype
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin
        enable-flash-late-interaction! enable-cumem-allocator! allow-deprecated-quantization!""",
    "Whole images are shared out among the shards whenever that is faster and memory allows.": "mm-encoder-tp-mode",
    "Images are prepared in the ingress. See --max-cached-pixel-bytes and --max-cached-image-tokens.": """
        mm-processor-cache-gb mm-processor-cache-type mm-hasher-algorithm mm-shm-cache-max-object-size-mb mm-tensor-ipc
        disable-mm-preprocessor-cache! mm-processor-device mm-ipc-gpu-memory-gb mm-device-do-normalize!""",
    "Memory is always kept for the largest image. See --max-pixels.": "skip-mm-profiling!",
    "Ray starts the shards, and every shard holds a slice of every layer and expert.": """
        distributed-executor-backend distributed-timeout-seconds cpu-distributed-timeout-seconds numa-bind!
        numa-bind-nodes... numa-bind-cpus... disable-custom-all-reduce! all2all-backend enable-eplb! eplb-config
        expert-placement-strategy enable-ep-weight-filter! enable-dbo! ubatch-size dbo-decode-token-threshold
        dbo-prefill-token-threshold dp-sync-interval disable-nccl-for-dp-synchronization! enable-hc-sp!
        enable-batch-sharded-sampling! enable-shm-tensor-arena! dcp-comm-backend dcp-q-replicate!
        dcp-kv-cache-interleave-size cp-kv-cache-interleave-size data-parallel-backend data-parallel-address
        data-parallel-rpc-port data-parallel-size-local data-parallel-supervisor-port dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold ray-workers-use-nsight!""",
    "A replica that fails is always replaced.": "enable-fault-tolerance! fault-tolerance-config",
    "Prompts are prepared on threads. For more, raise --min-ingress-replicas.": """
        api-server-count renderer-num-workers disable-frontend-multiprocessing!""",
    "Each shard reads its own slices from the checkpoint's files.": """
        safetensors-load-strategy safetensors-prefetch-num-threads safetensors-prefetch-block-size ignore-patterns...
        model-loader-extra-config use-tqdm-on-load! pt-load-map-location max-parallel-loading-workers code-revision""",
    "An adapter that has no slot (--max-loras) is read again from its file when it is needed.": "max-cpu-loras",
    "Adapters need only --lora-modules or --allow-runtime-lora-updating, and are applied whole.": """
        enable-lora! lora-dtype enable-tower-connector-lora! fully-sharded-loras!
        specialize-active-lora! enable-mixed-moe-lora-format! enable-moe-shared-loras! max-lora-cls-labels""",
    "The log has one line for each request, without its text. See --json-output.": """
        logging-config log-level log-config-file uvicorn-log-level disable-uvicorn-access-log! max-log-len
        disable-access-log-for-endpoints enable-log-requests! disable-log-requests! enable-log-outputs! log-error-stack!
        enable-log-deltas! disable-log-stats! aggregate-engine-logging! enable-logging-iteration-details!
        jit-monitor-mode jit-monitor-verbose! fail-on-environ-validation!""",
    "The server has its own metrics at /metrics, and traces for --otlp-endpoint.": """
        show-hidden-metrics-for-version collect-detailed-traces... per-request-spec-decode-metrics kv-cache-metrics!
        kv-cache-metrics-sample custom-histogram-buckets cudagraph-metrics! enable-layerwise-nvtx-tracing!
        enable-mfu-metrics! profiler-config enable-per-request-metrics! enable-server-load-tracking!""",
    "Replies always say how many tokens were cached.": "enable-prompt-tokens-details!",
    "The HTTP server has no such option.": """
        allowed-methods allowed-headers enable-request-id-headers! enable-offline-docs! sse-keep-alive-interval
        h11-max-incomplete-event-size h11-max-header-count fingerprint-mode fingerprint-value
        enable-tokenizer-info-endpoint!""",
    "It is for other families of models.": """
        cohere-is-reasoning-model! cohere-format diffusion-config engram-config""",
}

_REFUSALS = {
    "A model is split only by tensor parallelism. Give all its GPUs to --tensor-parallel-size.": """
        pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1""",
    "For several machines, start a Ray cluster and deploy to it once. See docs/deployment.md.": """
        nnodes=1 node-rank=0 headless! data-parallel-rank data-parallel-start-rank=0 data-parallel-hybrid-lb!
        data-parallel-external-lb! data-parallel-multi-port-external-lb! enable-elastic-ep! elastic-ep-max-dp-size""",
    "Choose GPUs with the variable CUDA_VISIBLE_DEVICES.": "device-ids",
    "Give the KV cache's size in tokens, as --max-batch-total-tokens.": "kv-cache-memory-bytes num-gpu-blocks-override",
    "Every layer's KV cache has the same dtype.": "kv-cache-dtype-skip-layers...",
    "Bound the queue with --max-concurrent-requests.": "max-num-queued-reqs max-num-queued-tokens",
    "Weights stay on the device. To make them fit, use --quantize or more shards.": """
        cpu-offload-gb=0|0.0 cpu-offload-params... offload-backend=auto offload-group-size=0 offload-num-in-group
        offload-prefetch-step offload-params...""",
    "The config, the tokenizer and the weights are all read from one checkpoint in Hugging Face's format.": """
        tokenizer tokenizer-revision tokenizer-mode=auto|hf|slow skip-tokenizer-init! tokens-only! hf-config-path
        config-format=auto|hf
        load-format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|pt|bitsandbytes""",
    "Give the token in the variable HF_TOKEN, where other users cannot read it.": "hf-token...",
    "Use --quantize, which rounds all of the matrices in one way.": "quantization-config",
    "Drafts come only from the checkpoint's MTP head or from n-grams.": "spec-model",
    "Log-probabilities are those of the raw logits.": "logprobs-mode=raw_logprobs",
    "A request may ask for at most 20 log-probabilities.": f"max-logprobs={'|'.join(map(str, range(21)))}",
    "Set return_tokens_as_token_ids in each request.": "return-tokens-as-token-ids!",
    "Set stream_options.include_usage in each request.": "enable-force-include-usage!",
    "An answer's role is always assistant.": "response-role=assistant",
    "Requests cannot carry embeddings.": "enable-prompt-embeds! enable-mm-embeds!",
    "No tokens of a video are pruned. Lower --video-fps or --max-pixels.": """
        video-pruning-rate=0|0.0 video-pruning-method""",
    "An adapter is applied whole, and only to the requests that name it.": "lora-target-modules... default-mm-loras",
    "Media may come from any public address, so restrict the server's network instead.": "allowed-media-domains...",
    "The server speaks plain HTTP on a TCP port. Put a reverse proxy in front of it.": """
        ssl-keyfile ssl-certfile ssl-ca-certs enable-ssl-refresh! ssl-cert-reqs=0 ssl-ciphers uds root-path grpc!
        grpc-port allow-credentials! disable-fastapi-docs!""",
    "The server loads no plugins, and calls no tools itself.": """
        middleware logits-processors... io-processor-plugin reasoning-parser-plugin tool-parser-plugin tool-server
        worker-cls=auto worker-extension-cls scheduler-cls model-class-overrides""",
    "To free the GPUs while the server is idle, use --min-replicas 0.": """
        enable-sleep-mode! sleep-mode-offload-cudagraph! sleep-preserve-parameter-names... enable-nccl-comm-suspend!""",
    "Each replica prefills and decodes for itself, with the weights that it started with.": """
        kv-transfer-config kv-events-config enable-scale-out! weight-transfer-config""",
    "One server runs both the encoders and the model. Use --disaggregated-encoder.": """
        ec-transfer-config ec-manager-config mm-encoder-only!""",
    "Answers carry no watermark, and none of the model's inner values.": """
        watermark-config enable-return-routed-experts! return-sampling-mask! enable-trace-replay! aux-output-config""",
}

VLLM_FLAGS = _flags("works", "", _WORKS)
for _reason, _names in _NOTICES.items():
    VLLM_FLAGS |= _flags("notice", _reason, _names)
for _reason, _names in _REFUSALS.items():
    VLLM_FLAGS |= _flags("refused", _reason, _names)

SHORT_FLAGS = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-asc": "api_server_count",
    "-sc": "speculative_config",
    "-dc": "diffusion_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-O": "optimization_level",
}

# Settings that have the same name in vLLM. Its YAML files may spell them with hyphens.
SHARED_SETTINGS = frozenset(
    """
    revision served_model_name task port device dtype kv_cache_dtype attention_backend rope_scaling trust_remote_code
    api_key allowed_local_media_path language_model_only chat_template default_chat_template_kwargs hf_overrides
    override_generation_config mm_processor_kwargs max_loras max_lora_rank
    """.split()
)
