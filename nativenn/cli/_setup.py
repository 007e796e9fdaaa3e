"""From the options of ``nativenn train`` to its data and its trainer."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import nativenn
from nativenn import _charts, datasets, models, nn, optim
from nativenn.cli._model_file import METADATA_KEY, MODELS, is_onnx, metadata_of
from nativenn.cli._outputs import check_output
from nativenn.cli._pixels import AS_IS, IMAGENET, Normalisation, Prepared, record, recorded
from nativenn.cli._pretrained import head_of, open_pretrained
from nativenn.cli._process_group import ProcessGroup
from nativenn.datasets._dataset import SAMPLE, files_of, has_image_files
from nativenn.nn._names import listed

# A new head learns this many times as fast as the pretrained layers under it.
_BODY_SLOWDOWN = 10


class Setup:
    """Creating one finds everything that can be wrong with the options."""

    def __init__(self, args: Namespace, defaults: Mapping[str, Any], group: ProcessGroup) -> None:
        self.args, self.group = args, group
        if group.leads:
            _check_outputs(args)
        if args.threads:
            nativenn.set_num_threads(args.threads)
        backend = nativenn.get_backend(args.backend)
        self.oracle = args.cross_check and nativenn.get_backend(args.cross_check)
        if type(self.oracle) is type(backend):
            raise ValueError(f"--cross-check: comparing {backend.name} with itself shows nothing")

        self.metadata = nn.read_metadata(args.resume) if args.resume else {}
        keys = (*defaults, "data", "size", "augment", "pretrained")
        given = {key: value for key in keys if (value := vars(args)[key]) is not None}
        if args.resume:
            self.settings = _resumed_settings(args.resume, self.metadata, given, defaults)
            self.trainer = self._resume(backend)
        else:
            self.settings = {**defaults, **given}
            self.trainer = self._fine_tune(backend) if args.pretrained else self._start(backend)
        self.name = self.settings["model"] or "model"
        self.metadata[METADATA_KEY] = self.settings
        names, (classes,) = self.data.class_names, self.trainer.model.output_shape
        self.metadata.setdefault("classes", [*names, *map(str, range(len(names), classes))])
        scaled = isinstance(self.data.x_train, datasets.ScaledImages)
        self.metadata["pixels"] = record(scaled, self.normalisation)
        self.images(self.data.x_train, training=True)

    def _load(self, size: Any, normalisation: Normalisation) -> None:
        """Read the data. The two arguments are what the model prefers, and options override."""
        path, size = self.args.data or SAMPLE, self.settings.get("size") or size
        wanted = self.args.size or (size if has_image_files(path) else None)
        self.data = (
            datasets.load(path, size=wanted) if self.args.data or wanted else datasets.load_sample()
        )
        self.normalisation = self.args.normalize or normalisation

    def images(self, images: Any, training: bool = False) -> Any:
        """Return images as the model takes them in the next epoch."""
        model, augment = self.trainer.model, training and self.settings.get("augment")
        if images.shape[1:] == model.input_shape and not augment and self.normalisation == AS_IS:
            return images
        seed = (model._store.seed, self.trainer.epoch) if augment else None
        return Prepared(images, model.input_shape[0], self.normalisation, seed)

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

    def _fine_tune(self, backend: Any) -> nn.Trainer:
        args, path = self.args, self.args.pretrained
        if args.model and is_onnx(path):
            raise ValueError(f"--model: {path} is a whole network, so leave it out")
        body = open_pretrained(path, [args.model] if args.model else MODELS)
        self._load(body.size, AS_IS)
        options = {"backend": backend, "seed": self.settings["seed"]}
        model = body.build(self.data.num_classes, self.data.input_shape, **options)
        # Published colour networks nearly all take ImageNet's, and a checkpoint knows its own.
        known = recorded(path, metadata_of(path))
        usual = IMAGENET if model.input_shape[0] == 3 else AS_IS
        self.normalisation = args.normalize or (known[1] if known else usual)
        self.settings["model"], (lr, groups) = body.name, _rates(model, self.settings["lr"])
        return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr, groups=groups))

    def _resume(self, backend: Any) -> nn.Trainer:
        path, lr = self.args.resume, self.args.lr
        if self.args.pretrained:
            raise ValueError("--resume goes on from its own weights, so leave --pretrained out")
        trainer = nn.Trainer.load(path, backend=backend, lr=lr)
        model, optimizer = trainer.model, trainer.optimizer
        if not isinstance(trainer.loss, nn.CrossEntropyLoss) or len(model.output_shape) != 1:
            raise ValueError(f"{path} does not hold a classifier trained with CrossEntropyLoss")
        known = recorded(path, self.metadata)
        self._load(model.input_shape[1:], known[1] if known else AS_IS)
        data, shapes = self.data, (self.data.input_shape, model.input_shape)
        fits = shapes[0] == shapes[1] or (len(shapes[0]) == 3 and shapes[0][1:] == shapes[1][1:])
        if not fits or data.num_classes > model.output_shape[0]:
            raise ValueError(
                f"{path} is for images of shape {model.input_shape} in {model.output_shape[0]} "
                f"classes, but the data has shape {data.input_shape} and {data.num_classes} classes"
            )
        classes = self.metadata.get("classes", data.class_names)
        if has_image_files(self.args.data or SAMPLE) and classes != data.class_names:
            raise ValueError(
                f"{path} has the classes {listed(classes)}, but the data has "
                f"{listed(data.class_names)}; for other classes, give it as --pretrained"
            )
        if self.settings.get("pretrained"):
            if lr is not None:
                optimizer.lr, optimizer.groups = _rates(model, lr)
        elif not callable(optimizer.lr):
            self.settings["lr"] = optimizer.lr
        return trainer


def _rates(model: nn.Model, lr: float) -> tuple[float, dict[str, Any]]:
    """Return the learning rate of pretrained layers, and the group of the new head."""
    return lr / _BODY_SLOWDOWN, {head_of(model): {"lr": lr}}


def _resumed_settings(
    path: str, metadata: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's settings, with the changes that a run under way can take."""
    saved = metadata.get(METADATA_KEY)
    settings = {**defaults, "model": None, "seed": None, **(saved if type(saved) is dict else {})}
    for key in ("model", "seed"):
        if given.get(key, settings[key]) != settings[key]:
            raise ValueError(f"--{key} {given[key]} differs from the {key} of {path}; leave it out")
    if settings.get("data") and "data" not in given:
        raise ValueError(f"{path} was trained with --data {settings['data']}; give --data again")
    return {**settings, **given}


def _check_outputs(args: Namespace) -> None:
    """Refuse a file that could not be written, or whose writing would destroy another."""
    if not (args.save or args.plot):
        return
    inputs: dict[str, Any] = {
        "--data": files_of(args.data or SAMPLE),
        "--pretrained": [args.pretrained],
    }
    if args.save:
        check_output("--save", args.save, inputs | {"--plot": [args.plot]})
    if args.plot:
        check_output("--plot", args.plot, inputs | {"--resume": [args.resume]})
        _charts.check_drawable(args.plot)
