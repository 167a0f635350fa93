"""A program that compiles a JSON list of grammars, and prints a line of JSON for each: what is wrong with it.

It is a process of its own because a few kilobytes of schema can keep llguidance busy for minutes, or overflow its
stack. Its arguments are the CPU seconds that it may take, and the special tokens that the grammar may name.

Given one text in place of the list, it converts that from GBNF, and prints what is wrong with it and then the Lark.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

_STACK_BYTES = 2**20  # less than a shard's threads have


class _Bytes:
    bos_token_id, eos_token_id = None, 256

    def __init__(self, special: list[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in ("<|end|>", *special)]
        self.special_token_ids = list(range(256, len(self.tokens)))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def problem_of(grammar: str, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()


def from_gbnf(text: str) -> tuple[str, str]:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return "", gbnf_to_lark(text)
    except RecursionError:
        return "it is too complex", ""
    except Exception as error:  # the converter raises bare Exceptions
        return str(error) or "it is not valid GBNF", ""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # its signal ends the process
    if isinstance(given := json.load(sys.stdin.buffer), str):
        print(*map(json.dumps, from_gbnf(given)), sep="\n")
        sys.exit()
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(sys.argv[2:])))
    with ThreadPoolExecutor(1) as thread:
        for grammar in given:
            print(json.dumps(thread.submit(problem_of, grammar, tokenizer).result()), flush=True)
