"""Which folders of images are classes, which are splits, and what is left out."""

import os

import pytest

from nativenn import datasets
from nativenn.datasets._dataset import locate

Image = pytest.importorskip("PIL.Image")

EACH = 5


def lay_out(root, folders):
    """Put images into each of ``folders``. ``a/x,y`` stands for ``a/x`` and ``a/y``."""
    for entry in folders.split():
        parent, _, names = entry.rpartition("/")
        for name in names.split(","):
            folder = root / parent / name
            folder.mkdir(parents=True, exist_ok=True)
            for i in range(EACH):
                Image.new("L", (2, 2)).save(folder / f"{i}.png")
    return root


def counts(classes):
    return sum(map(len, classes.values()))


@pytest.mark.parametrize(
    ("folders", "classes", "train", "test"),
    [
        ("training_set/forest,sea test_set/forest,sea", "forest sea", 10, 10),
        ("TrainData/a,b validset/a", "a b", 10, 5),
        ("train2017/a,b val2017/a,b", "a b", 10, 10),
        ("seg_train/seg_train/a,b seg_test/seg_test/a,b", "a b", 10, 10),
        ("zip/pets/Training/a,b zip/pets/Testing/a,b", "a b", 10, 10),
        ("train/a,b pruefung/a,b", "a b", 10, 10),
        ("learn/a,b test/a,b", "a b", 10, 10),
        ("a/train,test b/train,test", "a b", 10, 10),
        ("a,b test/a,b", "a b", 10, 10),
        ("train/a,b", "a b", 8, 2),
        ("train/a/x,y train/b/x,y", "a b", 16, 4),
        ("car,plane train/diesel,steam", "car plane train", 16, 4),
        ("diving,running training/gym,track", "diving running training", 16, 4),
        ("car,plane,train", "car plane train", 12, 3),
        ("car,test_tube bullet_train/new,old", "bullet_train car test_tube", 16, 4),
        ("cat/tabby,manx dog/pug,collie", "cat dog", 16, 4),
        ("train/bus,train val/bus,train", "bus train", 10, 10),
        ("train/bus,train val/train", "bus train", 10, 5),
        ("train/data,images val/data", "data images", 10, 5),
        ("test,control", "control test", 8, 2),
    ],
)
def test_every_image_is_used(folders, classes, train, test, tmp_path):
    data = datasets.load(lay_out(tmp_path, folders))
    assert (data.class_names, len(data.x_train), len(data.x_test)) == (classes.split(), train, test)
    assert locate(tmp_path).passed_over == []


@pytest.mark.parametrize(
    ("folders", "test", "left_out"),
    [
        ("train/a,b val/a,b test/a,b", 10, "10 files (in a split other than train and val)"),
        ("train/a,b test", 2, "5 files (in test, which has no class folders)"),
        ("train/a,b test/unknown", 2, "5 files (in test, which has no class folders)"),
        ("train/a,b unlabeled", 2, "5 files (in unlabeled, which has no class folders)"),
        ("train/a,b val test/a", 5, "5 files (in val, which has no class folders)"),
        ("training_set/a,b test_set/a,b single", 10, "5 files (in single, which has no class"),
        ("train/a,b train_big/a,b val/a", 5, "10 files (in a split other than train and val)"),
        ("train/a,b train val/a", 5, "5 files (in no class folder)"),
        ("a,b .", 2, "5 files (in no class folder)"),
        ("a/train,val,test b/train,val,test", 10, "10 files (in a further split)"),
    ],
)
def test_images_that_are_not_used_are_counted(folders, test, left_out, tmp_path):
    with pytest.warns(UserWarning, match="passed over") as caught:
        data = datasets.load(lay_out(tmp_path, folders))
    assert (data.class_names, len(data.x_test)) == (["a", "b"], test)
    assert [left_out in str(warning.message) for warning in caught] == [True]
    layout = locate(tmp_path)
    found = counts(layout.train) + counts(layout.test) + len(layout.passed_over[0].paths)
    assert found == len(list(tmp_path.rglob("*.png")))


@pytest.mark.parametrize(
    ("folders", "outer", "inner"),
    [
        ("cat/in,out dog/in,out", "'cat', 'dog'", "'in', 'out'"),
        ("2023/a,b,c 2024/a,b", "'2023', '2024'", "'a', 'b', 'c'"),
        ("2023/a,b,c 2024/a,b,d", "'2023', '2024'", "'a', 'b', 'c'"),
        ("A/a,b B/a,b pred", "'A', 'B', 'pred'", "'a', 'b'"),
        ("test/a,b val/a,b", "'test', 'val'", "'a', 'b'"),
        ("car train/diesel,steam", "'car', 'train'", "'diesel', 'steam'"),
        ("bus/new,old car/new,old train/new,old", "'bus', 'car', 'train'", "'new', 'old'"),
        ("car/old,suv train/old,steam", "'car', 'train'", "'old', 'steam'"),
        ("a,b train/a,b", "'a', 'b', 'train'", "'a', 'b'"),
    ],
)
def test_a_layout_with_two_meanings_is_refused_with_both(folders, outer, inner, tmp_path):
    with pytest.raises(ValueError, match=f"classes {outer}, or splits with the classes {inner}"):
        datasets.load(lay_out(tmp_path / "given", folders))
    # The message's advice settles it.
    lay_out(tmp_path / "moved/train", folders)
    assert ", ".join(map(repr, datasets.load(tmp_path / "moved").class_names)) == outer


@pytest.mark.parametrize("beside", ["docs", "zoo/train/a,b zoo/test/a,b"])
def test_a_whole_data_set_is_not_taken_for_a_class(beside, tmp_path):
    with pytest.raises(ValueError, match=r"the classes .*'pets'.*, or the data set in .*pets\."):
        datasets.load(lay_out(tmp_path, f"pets/train/a,b pets/test/a,b {beside}"))


def test_links_are_followed_without_looping(tmp_path):
    root = lay_out(tmp_path / "data", "a,b")
    lay_out(tmp_path / "elsewhere", "x,y,z")
    (root / "c").mkdir()
    for link, target in {
        "c/inner": "../../elsewhere/x",
        "c/again": "../../elsewhere/x",
        "d": "../elsewhere/y",
        "a/itself": ".",
        "a/root": "..",
        "a/above": "../..",
        "a/other": "../b",
        "b/other": "../a",
        "b/gone.png": "nothing.png",
        "b/knot": "knot",
    }.items():
        os.symlink(target, root / link)
    layout = locate(root)
    found = {name: len(paths) + len(layout.test[name]) for name, paths in layout.train.items()}
    assert found == dict.fromkeys("abcd", EACH)
    assert sorted((len(group.paths), group.unit) for group in layout.passed_over) == [
        (2, "file"),
        (6, "folder"),
    ]


def test_a_class_that_only_links_into_another_stays(tmp_path):
    (lay_out(tmp_path, "a") / "b").mkdir()
    os.symlink("../a", tmp_path / "b/inner")
    assert datasets.load(tmp_path).y_train.tolist() == [0] * 4 + [1] * 4


def test_a_class_without_a_readable_image_is_named(tmp_path):
    (lay_out(tmp_path, "a,b") / "c").mkdir()
    (tmp_path / "c/photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.warns(UserWarning, match=r"\(no images\): .*c$|does not read.*photo") as caught:
        datasets.load(tmp_path)
    assert len(caught) == 2
