"""Tokenises with llama.cpp. It reads a job as JSON, and prints the result as JSON.

It runs under a Python that has llama-cpp-python, and imports nothing from pinfer-tune.
"""

import json
import sys

import llama_cpp as llama


def main() -> None:
    job = json.load(sys.stdin)
    model = llama.Llama(job["model"], vocab_only=True, verbose=False)
    vocabulary = llama.llama_model_get_vocab(model.model)
    ids = [model.tokenize(text.encode(), add_bos=False, special=True) for text in job["texts"]]
    stops = [i for i in range(model.n_vocab()) if llama.llama_vocab_is_eog(vocabulary, i)]
    print(json.dumps({"ids": ids, "stops": stops}))


if __name__ == "__main__":
    main()
