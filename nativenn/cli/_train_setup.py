"""From the options of ``nativenn train`` to its data and its trainer."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import nativenn
from nativenn import _charts, datasets, models, nn, optim
from nativenn._files import expanded
from nativenn.cli._head import head_of
from nativenn.cli._hub import LocalWeights, find_weights
from nativenn.cli._metadata import SETTINGS_KEY, metadata_of
from nativenn.cli._model_file import MODELS, is_onnx
from nativenn.cli._outputs import Inputs, backend_files, check_outputs
from nativenn.cli._pixels import AS_IS, IMAGENET, Normalisation, PreparedImages, Scaling, recorded
from nativenn.cli._pretrained import open_pretrained
from nativenn.cli._process_group import ProcessGroup
from nativenn.datasets._dataset import SAMPLE, files_of, locate, read
from nativenn.datasets._layout import Layout
from nativenn.nn._names import listed

# A new head learns this many times as fast as the pretrained layers under it.
_BODY_SLOWDOWN = 10
# A pretrained weight whose root mean square is below this learns more slowly still.
_ORDINARY_WEIGHT = 0.3


class TrainingSetup:
    """Creating one finds everything that can be wrong with the options."""

    def __init__(self, args: Namespace, defaults: Mapping[str, Any], group: ProcessGroup) -> None:
        self.args, self.group = args, group
        if args.resume and args.pretrained:
            raise ValueError("--resume goes on from its own weights, so leave --pretrained out")
        if args.model and args.pretrained and is_onnx(args.pretrained):
            raise ValueError(f"--model: {args.pretrained} is a whole network, so leave it out")
        self.source = locate(args.data or SAMPLE)
        weights = find_weights(args.pretrained) if args.pretrained else None
        if group.leads and (args.save or args.plot):
            self._check_outputs(weights)
        if args.threads:
            nativenn.set_num_threads(args.threads)
        backend = nativenn.get_backend(args.backend)
        self.oracle = args.cross_check and nativenn.get_backend(args.cross_check)
        if type(self.oracle) is type(backend):
            raise ValueError(f"--cross-check: comparing {backend.name} with itself shows nothing")

        self.metadata = nn.read_metadata(args.resume) if args.resume else {}
        keys = (*defaults, "data", "size", "augment", "pretrained")
        given = {key: vars(args)[key] for key in keys if vars(args)[key] is not None}
        if args.resume:
            self.settings = _resumed_settings(args.resume, self.metadata, given, defaults)
            self.trainer = self._resume(backend)
        else:
            self.settings = {**defaults, **given}
            if weights:
                self.trainer = self._fine_tune(weights.path, backend)
            else:
                self.trainer = self._start(backend)
        self.name = self.settings["model"] or "model"
        self.metadata[SETTINGS_KEY] = self.settings
        names, (classes,) = self.data.class_names, self.trainer.model.output_shape
        self.metadata.setdefault("classes", [*names, *map(str, range(len(names), classes))])
        scaled = isinstance(self.data.x_train, datasets.ScaledImages)
        self.metadata["pixels"] = Scaling(scaled, self.normalisation).record()
        self.images(self.data.x_train, training=True)  # This refuses channels that do not fit.

    def _check_outputs(self, weights: LocalWeights | None) -> None:
        """Refuse a file that could not be written, or whose writing would harm an input."""
        args = self.args
        inputs: Inputs = {
            "--data": files_of(self.source),
            "--pretrained": weights.files if weights else [],
            "--backend": backend_files(args.backend),
            "--cross-check": backend_files(args.cross_check),
        }
        check_outputs([("--plot", args.plot), ("--save", args.save)], inputs)
        if not args.plot:
            return
        # Only --save may replace the checkpoint that the run goes on from.
        check_outputs([("--plot", args.plot)], {"--resume": [args.resume]})
        _charts.check_drawable(args.plot)
        folders = self.source.image_folders if isinstance(self.source, Layout) else set()
        chart = Path(expanded(args.plot)).resolve()
        if chart.suffix.lower() == ".png" and chart.parent in folders:
            raise ValueError(
                f"--plot {args.plot} would become an image of --data; draw it outside the class "
                "folders"
            )

    def _load(self, size: Any, normalisation: Normalisation) -> None:
        """Read the data. The two arguments are what the model prefers, and options override."""
        if self.args.size or isinstance(self.source, Layout):
            self.data = read(self.source, self.settings.get("size") or size)
        elif self.args.data:
            self.data = read(self.source, None)
        else:
            self.data = datasets.load_sample()
        self.normalisation = self.args.normalize or normalisation

    def images(self, images: Any, training: bool = False) -> Any:
        """Return images as the model takes them in the next epoch."""
        model, augment = self.trainer.model, training and self.settings.get("augment")
        if images.shape[1:] == model.input_shape and not augment and self.normalisation == AS_IS:
            return images
        seed = (model._store.seed, self.trainer.epoch) if augment else None
        return PreparedImages(images, model.input_shape[0], self.normalisation, seed)

    def _start(self, backend: Any) -> nn.Trainer:
        self._load(None, AS_IS)
        name, shape = self.settings["model"], self.data.input_shape
        try:
            model = getattr(models, name)(
                self.data.num_classes,
                input_shape=shape,
                backend=backend,
                seed=self.settings["seed"],
            )
        except ValueError as error:
            raise ValueError(
                f"{name} cannot take images of shape {shape}, though --model mlp takes any: {error}"
            ) from error
        return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=self.settings["lr"]))

    def _fine_tune(self, path: str, backend: Any) -> nn.Trainer:
        args = self.args
        body = open_pretrained(path, [args.model] if args.model else MODELS)
        self._load(body.size, AS_IS)
        options = {"backend": backend, "seed": self.settings["seed"]}
        model = body.build(self.data.num_classes, self.data.input_shape, **options)
        # Published colour networks nearly all take ImageNet's, and a checkpoint knows its own.
        known = recorded(path, metadata_of(path, body.module))
        usual = IMAGENET if model.input_shape[0] == 3 else AS_IS
        self.normalisation = args.normalize or (known.normalisation if known else usual)
        self.settings["model"] = body.name
        lr, groups = _rates(model, self.settings["lr"])
        return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr, groups=groups))

    def _resume(self, backend: Any) -> nn.Trainer:
        path, lr = self.args.resume, self.args.lr
        fine_tuning = bool(self.settings.get("pretrained"))
        trainer = nn.Trainer.load(path, backend=backend, lr=None if fine_tuning else lr)
        model, optimizer = trainer.model, trainer.optimizer
        if not isinstance(trainer.loss, nn.CrossEntropyLoss) or len(model.output_shape) != 1:
            raise ValueError(f"{path} does not hold a classifier trained with CrossEntropyLoss")
        known = recorded(path, self.metadata)
        self._load(model.input_shape[1:], known.normalisation if known else AS_IS)
        data, shape = self.data, self.data.input_shape
        # Grey and colour images are converted into each other.
        fits = shape == model.input_shape or (
            len(shape) == 3 and shape[1:] == model.input_shape[1:]
        )
        if not fits or data.num_classes > model.output_shape[0]:
            raise ValueError(
                f"{path} is for images of shape {model.input_shape} in {model.output_shape[0]} "
                f"classes, but the data has shape {data.input_shape} and {data.num_classes} classes"
            )
        classes = self.metadata.get("classes", data.class_names)
        if isinstance(self.source, Layout) and classes != data.class_names:
            raise ValueError(
                f"{path} has the classes {listed(classes)}, but the data has "
                f"{listed(data.class_names)}; for other classes, give it as --pretrained"
            )
        if fine_tuning:
            _scale_rates(optimizer, head_of(model), self.settings["lr"])
        elif not callable(optimizer.lr):
            self.settings["lr"] = optimizer.lr
        return trainer


def _rates(model: nn.Model, lr: float) -> tuple[float, dict[str, Any]]:
    """Return the learning rate of pretrained layers, and the groups that have other rates.

    Adam's steps have one size whatever a weight's is. That would wreck small weights, such as those
    that an exporter has folded a batch norm into, so their rate follows their size.
    """
    head, body_lr = head_of(model), lr / _BODY_SLOWDOWN
    groups = {head: {"lr": lr}}
    for name, weight in model.parameters().items():
        if len(weight.shape) > 1 and not name.startswith(head):
            size = float(np.sqrt(np.mean(np.square(model.backend.to_numpy(weight)))))
            if 0 < size < _ORDINARY_WEIGHT:
                groups[name] = {"lr": body_lr * size / _ORDINARY_WEIGHT}
    return body_lr, groups


def _scale_rates(optimizer: Any, head: str, lr: float) -> None:
    """Give the head the rate ``lr``, and change the other rates in proportion."""
    factor = lr / optimizer.groups[head]["lr"]
    optimizer.lr *= factor
    optimizer.groups = {
        prefix: {**group, "lr": group["lr"] * factor} for prefix, group in optimizer.groups.items()
    }


def _resumed_settings(
    path: str, metadata: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's settings, with the changes that a run under way can take."""
    saved = metadata.get(SETTINGS_KEY)
    settings = {**defaults, "model": None, "seed": None, **(saved if type(saved) is dict else {})}
    for key in ("model", "seed"):
        if given.get(key, settings[key]) != settings[key]:
            raise ValueError(f"--{key} {given[key]} differs from the {key} of {path}; leave it out")
    if settings.get("data") and "data" not in given:
        raise ValueError(f"{path} was trained with --data {settings['data']}; give --data again")
    return {**settings, **given}
