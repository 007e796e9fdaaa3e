"""Teach a published text model to tell praise from complaints, by training low-rank adapters.

It needs `pip install 'nativenn[text]' transformers`, the latter for its tokenizer alone.
"""

from transformers import AutoTokenizer

from nativenn import models, nn, optim

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BAD = ["awful", "boring", "poor", "dull", "bad", "disappointing", "terrible", "dreadful"]
GOOD = ["great", "lovely", "superb", "fine", "good", "delightful", "wonderful", "excellent"]


def reviews(tokenizer, things, words):
    """Return the tokens and the labels of made-up reviews. Put your own texts here."""
    pairs = [(thing, word) for thing in things for word in words]
    texts = [f"The {thing} was {word}." for thing, word in pairs]
    labels = [int(word in GOOD) for _, word in pairs]
    return dict(tokenizer(texts, padding=True, return_tensors="np")), labels


def main(weights="int8"):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    x, y = reviews(tokenizer, ["film", "hotel", "food", "service"], BAD[:6] + GOOD[:6])
    unseen = reviews(tokenizer, ["book", "concert", "trip"], BAD[6:] + GOOD[6:])

    model = models.from_pretrained(NAME, weights=weights, head="classes", num_labels=2)
    model = nn.lora(model, "*.query", "*.value", rank=8)
    model.unfreeze("classifier")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.AdamW(5e-3))
    trainer.fit(x, y, epochs=6, batch_size=12, progress=True)

    accuracy = trainer.evaluate(*unseen)["accuracy"]
    print(f"Accuracy on new words: {accuracy:.2f}")
    return model, accuracy


if __name__ == "__main__":
    main()
