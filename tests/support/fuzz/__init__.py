"""Coverage-guided fuzzers for the parsers that read a guest's bytes.

    python -m tests.support.fuzz TARGET -max_total_time=300

Options are libFuzzer's. Each target is a module here with `SEEDS`, `WORDS` and `check(data)`, which
raises if a parser misbehaves. The corpus grows in `.cache/fuzz`, and an input that fails is saved
there. Once the fault is mended, add that input to the target's `FOUND`, which CI replays.
"""

TARGETS = ("http1_requests", "http1_responses", "tls_hello", "dns_queries", "git_pushes")
