"""The encoder of sentence-transformers/all-MiniLM-L6-v2 as a module, with the published weights.

It prints how alike some sentences are, and needs `pip install huggingface_hub tokenizers`.
"""

import argparse

import numpy as np
from safetensors.numpy import load_file

from nativenn import nn, ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS, POSITIONS, WIDTH, HIDDEN, HEADS, DEPTH = 30522, 512, 384, 1536, 12, 6
NORM = nn.LayerNorm(eps=1e-12)
SENTENCES = ["A man is playing a guitar.", "Someone makes music.", "The market fell on Monday."]

# The attributes have the names of BERT's tensors, so the file loads without renaming.


class Embeddings(nn.Module):
    def __init__(self):
        self.word_embeddings = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.position_embeddings = nn.Embedding(POSITIONS, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = NORM

    def forward(self, ids):
        places = self.position_embeddings(ops.arange(ids.shape[1]))
        first_sentence = self.token_type_embeddings(np.array([0]))
        return self.LayerNorm(self.word_embeddings(ids) + places + first_sentence)


class Output(nn.Module):
    """How both halves of a block end."""

    def __init__(self):
        self.dense, self.LayerNorm = nn.Linear(WIDTH), NORM

    def forward(self, branch, shortcut):
        return self.LayerNorm(self.dense(branch) + shortcut)


class Block(nn.Module):
    def __init__(self):
        projections = dict.fromkeys(["query", "key", "value"], nn.Linear(WIDTH))
        self.attention = {"self": projections, "output": Output()}
        self.intermediate = nn.Sequential({"dense": nn.Linear(HIDDEN), "gelu": nn.GELU()})
        self.output = Output()

    def forward(self, x, mask):
        q, k, v = (
            project(x).reshape(*x.shape[:2], HEADS, -1).transpose(0, 2, 1, 3)
            for project in self.attention["self"].values()
        )
        heads = ops.attention(q, k, v, mask=mask[:, None, None])
        x = self.attention["output"](heads.transpose(0, 2, 1, 3).reshape(x.shape), x)
        return self.output(self.intermediate(x), x)


class SentenceEncoder(nn.Module):
    """Gives a vector for each token, and their mean over the real ones, with length 1."""

    def __init__(self):
        self.embeddings = Embeddings()
        self.encoder = {"layer": [Block()] * DEPTH}

    def forward(self, ids, mask):
        x = self.embeddings(ids)
        for block in self.encoder["layer"]:
            x = block(x, mask)
        total = ops.where(mask[:, :, None], x, 0).sum(1)
        return {"tokens": x, "sentence": total / ops.sqrt((total**2).sum(1, keepdims=True))}


def load(weights, backend="native"):
    """Return the model, for any number of tokens up to 512, from its safetensors file."""
    inputs = {"ids": nn.Input((16,), "int64"), "mask": nn.Input((16,), "bool")}
    model = nn.Model(SentenceEncoder(), inputs, backend=backend)
    unused = ("pooler.", "embeddings.position_ids")
    model.load_state_dict({k: v for k, v in load_file(weights).items() if not k.startswith(unused)})
    return model


def main(sentences, backend="native"):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    # This tokenizer pads or cuts each text to 128 tokens.
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    encoded = tokenizer.encode_batch(sentences)
    batch = {"ids": [e.ids for e in encoded], "mask": [e.attention_mask for e in encoded]}

    vectors = load(hf_hub_download(NAME, "model.safetensors"), backend).predict(batch)["sentence"]
    for sentence, cosines in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in cosines), sentence)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", default="native")
    main(**vars(parser.parse_args()))
