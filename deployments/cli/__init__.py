"""The `qwen2vl` command, and the private Ray that it starts."""


def main(argv: list[str] | None = None) -> None:
    # Imported late, because `scripts/gpu-check` uses `verify` on machines that lack the server's dependencies.
    from deployments.cli import parser

    parser.main(argv)
