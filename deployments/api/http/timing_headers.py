"""The `x-*` headers that say what a request cost. They are TGI's, which also sends them with completions."""

from copy import deepcopy

from deployments.ingress.exchange import Exchange


def opening_headers(exchange: Exchange, characters: int) -> dict[str, str]:
    """Those that are known when a stream begins."""
    return {"x-compute-type": exchange.service.settings.device, "x-compute-characters": str(characters)}


def closing_headers(exchange: Exchange, characters: int, generated_tokens: int) -> dict[str, str]:
    record = deepcopy(exchange.record)  # the real one's last stage lasts until the response is ready
    record.end_stage()
    inference = record.seconds("prefill", "generate", "resume")
    seconds = {
        "x-total-time": record.duration,
        "x-validation-time": record.seconds("fetch", "prepare"),
        "x-queue-time": record.seconds("wait", "queue"),
        "x-inference-time": inference,
        "x-time-per-token": inference / record.longest_answer,
    }
    return {
        **opening_headers(exchange, characters),
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{record.duration:.6f}",  # alone in seconds
        "x-prompt-tokens": str(record.prompt_tokens),
        "x-generated-tokens": str(generated_tokens),
    }
