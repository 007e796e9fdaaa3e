"""Fine-tune a published ONNX file, MiniLM, as a text classifier, and export the result.

It needs the extra ``onnx``, and the packages huggingface_hub and tokenizers. The texts are made
from templates; put your own in their place.
"""

import argparse

import numpy as np

from nativenn import nn, onnx, ops, optim

NAME = "Xenova/all-MiniLM-L6-v2"
TOPICS = {
    "food": ["soup", "bread", "cheese", "noodles", "salad", "pancakes", "curry", "dumplings"],
    "sport": ["tennis", "rowing", "hockey", "boxing", "skiing", "rugby", "fencing", "cricket"],
    "music": ["jazz", "violins", "opera", "drums", "choirs", "guitars", "reggae", "trumpets"],
}
TEMPLATES = [
    "I like {}.",
    "We talked about {} all evening.",
    "Who knows much about {}?",
    "More {}!",
]


class Classifier(nn.Module):
    """A new head on the mean of the real tokens' vectors."""

    def __init__(self, encoder, classes):
        self.encoder, self.head = encoder, nn.Linear(classes)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=0 * input_ids
        )
        real = attention_mask[:, :, None]
        return self.head(ops.sum(tokens * real, 1) / ops.sum(real, 1))


def examples(tokenizer, words):
    """Return texts about those words of each topic, as padded tokens, and their labels."""
    about = enumerate(TOPICS.values())
    pairs = [(t.format(w), label) for label, each in about for w in each[words] for t in TEMPLATES]
    encoded = tokenizer.encode_batch([text for text, _ in pairs])
    ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
    longest = mask.sum(1).max()
    x = {"input_ids": ids[:, :longest], "attention_mask": mask[:, :longest]}
    return x, np.array([label for _, label in pairs])


def main(output):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    train, test = examples(tokenizer, slice(5)), examples(tokenizer, slice(5, None))

    encoder = onnx.load_module(hf_hub_download(NAME, "onnx/model.onnx"))
    inputs = dict.fromkeys(train[0], nn.Input((16,), "int64"))
    model = nn.Model(Classifier(encoder, len(TOPICS)), inputs)
    model.freeze("encoder.embeddings")
    optimizer = optim.AdamW(lr=3e-5, groups={"head": {"lr": 1e-2}})
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optimizer)
    accuracy = trainer.fit(*train, epochs=3, batch_size=12, validation=test)["val_accuracy"][-1]

    onnx.export(model, output, dynamic_axes={name: [1] for name in inputs})
    print(f"{accuracy:.0%} right on words that it has not been trained on; wrote {output}")
    return model, accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="classifier.onnx")
    main(**vars(parser.parse_args()))
