"""Give a ResNet-18 that was trained on ImageNet a new head for Fashion-MNIST, with the body frozen.

The weights are those of timm/resnet18.a1_in1k. Pass their safetensors file as --weights, or let
huggingface_hub (`pip install huggingface_hub`) download it.
"""

import argparse

import numpy as np
from safetensors.numpy import load_file

import nativenn
from nativenn import datasets, models, nn, optim

SIZE = (64, 64)
IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
IMAGENET_STD = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def download():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def prepare(backend, grey):
    """Enlarge grey images, and give them the three normalised channels that the body knows."""
    enlarged = backend.to_numpy(backend.interpolate(backend.asarray(grey), SIZE, mode="linear"))
    return (enlarged - IMAGENET_MEAN) / IMAGENET_STD


def main(weights=None, backend="native", images=400, epochs=2):
    backend, data = nativenn.get_backend(backend), datasets.load_sample()
    x, y = prepare(backend, data.x_train[:images]), data.y_train[:images]
    test = prepare(backend, data.x_test[:200]), data.y_test[:200]

    model = models.resnet18(num_classes=10, input_shape=x.shape[1:], backend=backend)
    pretrained = load_file(weights or download())
    body = {name: array for name, array in pretrained.items() if not name.startswith("fc.")}
    missing, _ = model.load_state_dict(body, strict=False)
    print("Not pretrained:", ", ".join(missing))

    # Frozen layers keep their weights and statistics, and the backward pass stops at the head.
    model.freeze()
    model.unfreeze("fc")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=3e-3))
    trainer.fit(x, y, epochs=epochs, batch_size=16, progress=True)

    accuracy = trainer.evaluate(*test)["accuracy"]
    print(f"Test accuracy: {accuracy:.3f}")
    return model, accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="a safetensors file of ResNet-18 weights")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--images", type=int, default=400, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=2)
    main(**vars(parser.parse_args()))
