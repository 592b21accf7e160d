"""`tandem demo`: a pretrained sentence encoder, compiled once to a chip binary and once for a GPU."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers import Tokenizer

from tandem.backends import get_backend
from tandem.compiler.ir.dtypes import Array
from tandem.isa.binary import Binary
from tandem.model import Model, load, locate

REPOSITORY = "hf:Xenova/all-MiniLM-L6-v2"
MODEL = f"{REPOSITORY}/onnx/model.onnx"
DIMS = {"batch_size": (1, 8), "sequence_length": (1, 512)}
QUERY = "How can I make matrix multiplication run faster in hardware?"
SENTENCES = (
    "The cat fell asleep in a patch of afternoon sun.",
    "A systolic array multiplies matrices with little memory traffic.",
    "Fold the egg whites gently into the batter.",
    "GPUs speed up linear algebra with thousands of threads.",
    "The night train to Vienna leaves from platform nine.",
    "A compiler turns source code into machine instructions.",
)


def run_demo() -> None:
    print(f"Model   {MODEL}")
    inputs = _tokenized([QUERY, *SENTENCES])
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.tdm")
        load(MODEL, device="sim", dtype="bf16", dims=DIMS).save(path)
        binary, chip = Binary.load(path), load(path)
    print(f"Chip    {binary.config}, bf16")
    print(f"Binary  {len(binary.program):,} bytes of program and {len(binary.weights) / 1e6:.1f} MB of weights,")
    print(f"        for {' and '.join(f'{dim.name} {dim.least}:{dim.greatest}' for dim in binary.dims)}")
    backend = get_backend()
    print(f"Against {backend.name}: {backend.description}, fp32")
    ours, theirs = _embeddings(chip, inputs), _embeddings(load(MODEL, device=backend.name, dims=DIMS), inputs)

    print(f"\nSimilarity to: {QUERY}\n{'sim':>8}{backend.name:>9}")
    scores = [vectors[1:] @ vectors[0] for vectors in (ours, theirs)]
    rankings = [np.argsort(-score).tolist() for score in scores]
    for i in rankings[0]:
        print(f"{scores[0][i]:8.3f}{scores[1][i]:9.3f}  {SENTENCES[i]}")
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    order = "the same ranking" if rankings[0] == rankings[1] else "different rankings"
    batch, length = inputs["input_ids"].shape
    print(f"\nAgreement    {order}; the embeddings differ by {error:.1e} (relative L2)")
    print(f"Cycles       {chip.stats.cycles:,} for {batch} sentences of {length} tokens, memory traffic included")
    print(f"Utilization  {chip.stats.utilization:.1%} of the array")


def _tokenized(sentences: list[str]) -> dict[str, Array]:
    tokenizer = Tokenizer.from_file(str(locate(f"{REPOSITORY}/tokenizer.json")))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(encoding, field) for encoding in encodings]) for name, field in fields.items()}


def _embeddings(model: Model, inputs: dict[str, Array]) -> Array:
    """Returns each sentence's embedding, which is the normalised sum of its tokens' vectors."""
    sums = (model(**inputs)["last_hidden_state"].numpy() * inputs["attention_mask"][..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))
