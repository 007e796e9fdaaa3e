"""Folders of image files."""

import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

from nativenn import datasets, models, nn, optim
from tests.bounds import assert_exact
from tests.datasets.files import write_classes

Image = pytest.importorskip("PIL.Image")

GREY = (np.arange(24).reshape(4, 6) * 11).astype(np.uint8)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])
CLEAR = GREY[0, 1] == GREY


def pixels_of(tmp_path, image, name="x.png", **options):
    """Read one file back, as the second class's only image beside a colour one."""
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
    for i in range(2):
        Image.fromarray(COLOUR).save(tmp_path / f"a/{i}.png")
    image.save(tmp_path / "b" / name, **options)
    return np.moveaxis(datasets.load(tmp_path).x_train.pixels[1], 0, 2)


def palette():
    image = Image.fromarray(GREY // 11).convert("P")
    image.putpalette(COLOUR.tobytes())
    return image


def with_alpha(pixels):
    return Image.fromarray(np.dstack([pixels, np.where(CLEAR, 0, 255).astype(np.uint8)]))


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return Image.fromarray(np.rot90(COLOUR)), {"exif": exif}, COLOUR


AS_GREY = np.dstack([GREY] * 3)
KINDS = {
    "colour": lambda: (Image.fromarray(COLOUR), {}, COLOUR),
    "grey": lambda: (Image.fromarray(GREY), {}, AS_GREY),
    "one bit": lambda: (Image.fromarray(GREY > 99), {}, 255 * (AS_GREY > 99)),
    "16 bits": lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}, AS_GREY),
    "palette": lambda: (palette(), {}, COLOUR),
    "clear palette": lambda: (
        palette(),
        {"transparency": 1},
        np.where(CLEAR[..., None], 255, COLOUR),
    ),
    "alpha": lambda: (with_alpha(COLOUR), {}, np.where(CLEAR[..., None], 255, COLOUR)),
    "grey and alpha": lambda: (with_alpha(GREY), {}, np.where(CLEAR[..., None], 255, AS_GREY)),
    "EXIF": turned,
    "turned TIFF": lambda: (turned()[0], turned()[1] | {"format": "TIFF"}, COLOUR),
    "turned WebP": lambda: (turned()[0], turned()[1] | {"format": "WEBP", "lossless": 1}, COLOUR),
    "junk for EXIF": lambda: (Image.fromarray(COLOUR), {"exif": b"Exif\0\0junk junk"}, COLOUR),
    "floats": lambda: (Image.fromarray(GREY / np.float32(255)), {"format": "TIFF"}, AS_GREY),
    "misnamed": lambda: (Image.fromarray(COLOUR), {"format": "BMP"}, COLOUR),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_looks_as_a_viewer_shows_it(kind, tmp_path):
    image, options, expected = KINDS[kind]()
    assert_exact(pixels_of(tmp_path, image, **options), expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_turned_jpeg(mode, tmp_path):
    upright = np.zeros((32, 48, 3), np.uint8)
    upright[:16, :, 0] = upright[:, :16, 2] = 255
    image = Image.fromarray(np.rot90(upright)).convert(mode)
    found = pixels_of(tmp_path, image, "X.JPG", **turned()[1])
    assert_exact(found[:: len(found) - 1, :: found.shape[1] - 1] > 127, upright[::31, 8::39] > 127)


def exif_with_text_for_resolution(text):
    entries = [
        (0x0112, 3, 1, struct.pack("<H", 6)),
        (0x011A, 2, len(text) + 1, text),
        (0x0128, 3, 1, struct.pack("<H", 2)),
    ]
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("dpi", [{}, {"dpi": (72, 72)}])
@pytest.mark.parametrize(
    ("exif", "is_turned"),
    [
        (b"Exif\0\0junk, and no TIFF header", False),
        (b"Exif\0\0II*\0\xff\xff\xff\x7f", False),
        (b"Exif\0\0MM", False),
        *((exif_with_text_for_resolution(text), True) for text in (b"72", b"1", b"", b"a/b")),
    ],
)
def test_wrong_exif_data_does_not_spoil_a_jpeg(exif, is_turned, dpi, tmp_path):
    from nativenn.datasets._images import read_image, shape_on_disk

    image, path = Image.fromarray(COLOUR), tmp_path / "x.jpg"
    image.save(tmp_path / "clean.jpg")
    image.save(path, exif=exif, **dpi)
    clean = np.asarray(Image.open(tmp_path / "clean.jpg"))
    expected = np.moveaxis(np.rot90(clean, -1) if is_turned else clean, 2, 0)
    assert_exact(read_image(path, shape_on_disk(path)), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_applied_once(orientation, suffix, tmp_path):
    from PIL import ImageOps

    from nativenn.datasets._images import read_image, shape_on_disk

    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("x.png", f"x.{suffix}"):
        Image.fromarray(COLOUR).save(tmp_path / name, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "x.png"))
    expected = np.moveaxis(np.asarray(upright), 2, 0)
    assert_exact(read_image(tmp_path / name, shape_on_disk(tmp_path / name)), expected)


@pytest.mark.parametrize(
    "name", ["x.bmp", "x.TIFF", "x.webp", "x.jfif", "x.gif", "x.ppm", "x.tga", "x", "x.jpg_large"]
)
def test_every_format_that_pillow_reads(name, tmp_path):
    format = Image.registered_extensions().get(name[1:].lower(), "JPEG")
    found = pixels_of(tmp_path, Image.fromarray(COLOUR), name, format=format)
    assert_exact(found, np.asarray(Image.open(tmp_path / "b" / name).convert("RGB")))


@pytest.mark.parametrize("value", [np.float32(200), np.float32("nan"), np.int32(-9999)])
def test_pixels_that_would_be_clipped_are_refused(value, tmp_path):
    with pytest.raises(ValueError, match=r"x\.tif has pixels from"):
        pixels_of(tmp_path, Image.fromarray(np.full((4, 6), value)), "x.tif")


def test_sizes(tmp_path):
    write_classes(tmp_path, size=(12, 20))
    assert datasets.load(tmp_path).input_shape == (3, 12, 20)
    bordered = np.zeros((50, 150), np.uint8)
    bordered[:, 40:110] = 255
    Image.fromarray(bordered).save(tmp_path / "red/wide.png")
    data = datasets.load(tmp_path)
    assert data.input_shape == (3, 12, 12)
    assert sum((image == 1).all() for x in (data.x_train, data.x_test) for image in x[:]) == 1
    assert datasets.load(tmp_path, size=(5, 7)).x_test[0].shape == (3, 5, 7)


def test_a_fifth_is_held_out_and_stray_files_are_passed_over(tmp_path):
    write_classes(tmp_path, count=10)
    before = datasets.load(tmp_path)
    for stray in (
        "README.txt",
        "cover.png",
        "red/Thumbs.db",
        "red/._0.png",
        "__MACOSX/red/0.png",
        "notes/a.txt",
        "red/.ipynb_checkpoints/0.png",
    ):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("no image")
    with pytest.warns(UserWarning, match=r"cover\.png|notes") as caught:
        data = datasets.load(tmp_path)
    assert len(caught) == 2
    assert data.class_names == ["blue", "red"]
    assert_exact(data.y_train, [0] * 8 + [1] * 8)
    assert_exact(data.y_test, [0, 0, 1, 1])
    assert_exact(data.x_test, before.x_test)
    assert_exact(data.x_train[:].mean((2, 3)).argmax(1), 2 - 2 * data.y_train)


def test_folders_for_training_and_testing_within_an_unpacked_archive(tmp_path):
    write_classes(tmp_path / "pets/Train", count=3)
    write_classes(tmp_path / "pets/val", count=2, names=["red"])
    data = datasets.load(tmp_path)
    assert (len(data.x_train), data.y_test.tolist()) == (6, [1, 1])
    write_classes(tmp_path / "pets/val", names=["green"])
    with pytest.raises(ValueError, match="test images of the class 'green'"):
        datasets.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["red"]}, "only one class, 'red'"),
        ({"count": 1}, "none to test on"),
        ({"names": ["train", "test"]}, "need a folder for each class"),
    ],
)
def test_folders_that_are_no_data_set(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        datasets.load(write_classes(tmp_path, **options))


@pytest.mark.parametrize("kept", [0, 20, -200])
def test_a_damaged_image_is_named(kept, tmp_path):
    path = write_classes(tmp_path) / "red/3.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"red/3\.png is .*damaged"):
        list(map(np.asarray, datasets.load(tmp_path)))


def test_the_next_batch_is_read_during_a_step(tmp_path, monkeypatch):
    from nativenn.datasets import _images

    data, read = datasets.load(write_classes(tmp_path, count=10)), _images.read_image
    arrived, overlaps = threading.Semaphore(0), []
    monkeypatch.setattr(_images, "read_image", lambda *args: (read(*args), arrived.release())[0])

    def loss(backend, output, target):
        if not overlaps:  # Two batches, and no more, arrive before the first step ends.
            overlaps.append(all(arrived.acquire(timeout=30) for _ in range(8)))
            overlaps.append(sum(arrived.acquire(blocking=False) for _ in range(8)) < 4)
        return nn.CrossEntropyLoss()(backend, output, target)

    pair = [models.mlp(2, input_shape=data.input_shape) for _ in range(2)]
    for model, x in zip(pair, (data.x_train, None), strict=True):
        nn.Trainer(model, loss, optim.Sgd()).fit(x or data.x_train[:], data.y_train, batch_size=4)
    assert overlaps == [True, True]
    assert_exact(pair[0].predict(data.x_test), pair[1].predict(data.x_test[:]))


def test_without_pillow_it_says_what_to_install(tmp_path):
    code = "import sys, nativenn; sys.modules['PIL'] = None; nativenn.datasets.load(sys.argv[1])"
    command = [sys.executable, "-c", code, write_classes(tmp_path)]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert "pip install 'nativenn[images]'" in error.splitlines()[-1]
