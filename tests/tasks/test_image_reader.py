import gzip
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.manual import CHECKOUT
from treadle.errors import TreadleError
from treadle_tasks.params import Data
from treadle_tasks.readers import images
from treadle_tasks.readers.images import folders

SAMPLE = CHECKOUT / "tasks/treadle_tasks/samples/images"
# Dark but for its upper left quarter, so that any turn or mirroring shows.
PICTURE = np.full((32, 32), 40, np.uint8)
PICTURE[:16, :16] = 200


def save(root, name, image=None, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PICTURE)).save(root / name, **options)


def prepare(tmp_path, out="out", **options):
    return images.prepare(tmp_path / "in", Data(**options), tmp_path / out)


def test_every_way_to_save_a_picture_gives_the_same_pixels(tmp_path):
    root, plain, turned = tmp_path / "in", Image.fromarray(PICTURE), Image.Exif()
    turned[0x0112] = 6
    veil = np.dstack([np.zeros_like(PICTURE), 255 - PICTURE])  # black that white shines through
    save(root, "a/grey.png")
    save(root, "a/LARGE.JPG", plain.resize((640, 480), Image.Resampling.NEAREST).convert("RGB"))
    save(root, "a/turned.jpeg", plain.rotate(90), exif=turned, quality=95)
    save(root, "a/deeper/16 bits.png", Image.fromarray(PICTURE.astype(np.uint16) * 257))
    save(root, "b/alpha.PNG", Image.fromarray(veil))
    save(root, "b/alpha.webp", Image.fromarray(veil).convert("RGBA"), lossless=True)
    save(root, "b/palette.png", plain.convert("P"))
    save(root, "b/ink.jpg", plain.convert("CMYK"), quality=95)
    save(root, "b/misnamed.jpg", format="PNG")
    for stray in (".DS_Store", "a/._grey.png", "a/Thumbs.db", "b/notes.txt", "__MACOSX/a/x.png"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("stray")
    prepared = prepare(tmp_path, image_size=32)
    assert prepared.manifest["classes"] == ["a", "b"]
    assert prepared["targets"].tolist() == [0] * 4 + [1] * 5
    assert prepared["inputs"].shape == (9, 32, 32, 3)
    for name, pixels in zip(prepared.files, prepared["inputs"], strict=True):
        assert np.abs(pixels - PICTURE[..., None].astype(int)).mean() < 2, name


def test_identity_follows_the_pixels_alone(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 300, 3), np.uint8))
    save(tmp_path / "in", "a/1.jpg", noise)
    save(tmp_path / "in", "a/2.png", noise)
    save(tmp_path / "in", "b/1.jpg", noise, comment="tagged later")
    save(tmp_path / "in", "b/2.webp", noise, lossless=True)
    save(tmp_path / "in", "b/3.jpg", noise.rotate(180))
    identity = prepare(tmp_path)["identity"].tolist()
    assert identity[:2] == identity[2:4]
    assert len(set(identity)) == 3
    assert prepare(tmp_path, "small", image_size=8)["identity"].tolist() == identity


def test_processes_write_the_same_bytes_as_threads(tmp_path, monkeypatch):
    for at in range(20):
        save(tmp_path / "in", f"{at % 2}/{at}.png", Image.fromarray(PICTURE + at))
    prepare(tmp_path, "threads")
    monkeypatch.setattr(folders, "_FILES_WORTH_PROCESSES", 1)
    prepare(tmp_path, "processes")
    for path in (tmp_path / "threads").iterdir():
        assert path.read_bytes() == (tmp_path / "processes" / path.name).read_bytes()


def test_a_source_keeps_its_own_splits(tmp_path):
    for name in ("Test/Cats/1.png", "train/cats/1.png", "train/dogs/1.png", "val/dogs/1.png"):
        save(tmp_path / "in", name)
    prepared = prepare(tmp_path)
    assert prepared.manifest["classes"] == ["cats", "dogs"]
    assert (prepared["role"].tolist(), prepared["targets"].tolist()) == ([2, 0, 0, 1], [0, 0, 1, 1])


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus/1.png", "train/1.png"):
        save(tmp_path / "in", name)
    assert prepare(tmp_path).manifest["classes"] == ["bus", "train"]


def test_phone_photos_with_a_second_frame_have_their_own_identities(tmp_path):
    for at, name in enumerate(("a/1.jpg", "b/1.jpg")):
        frames = [Image.fromarray(PICTURE + 30 * at), Image.fromarray(PICTURE)]
        save(
            tmp_path / "in", name, frames[0], format="MPO", save_all=True, append_images=frames[1:]
        )
    prepared = prepare(tmp_path)
    assert len(set(prepared["identity"])) == 2
    assert prepared["inputs"][:, 0, 0, 0].tolist() == [200, 230]


def huge_png(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a/bad.jpg", b"<html>", "bad.jpg cannot be read as an image"),
        ("a/cut.png", huge_png(100), "cut.png cannot be read as an image"),
        ("a/big.png", huge_png(11_000), "big.png is past the limit of 120,000,000 pixels"),
        ("a/big.png", huge_png(100_000), "big.png is past the limit"),
        ("a/phone.HEIC", b"", "phone.HEIC. Convert them"),
        ("c/.DS_Store", b"", "in/c has no images"),
        ("loose.png", b"", "loose.png is in no class's folder"),
        ("train/a/1.png", b"", "a, b should be inside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_data_is_reported_with_its_file(tmp_path, name, content, message):
    save(tmp_path / "in", "a/1.png")
    save(tmp_path / "in", "b/1.png")
    (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "in" / name).write_bytes(content)
    with pytest.raises(TreadleError, match=message):
        prepare(tmp_path)


def unpack_sample(folder):
    shutil.copytree(SAMPLE, folder)
    for path in folder.glob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))


def test_idx_files_count_once_and_must_be_whole(tmp_path):
    unpack_sample(tmp_path / "in")
    prepared = prepare(tmp_path)
    assert np.bincount(prepared["role"]).tolist() == [5000, 0, 1000]
    assert prepared.manifest["classes"][prepared["targets"][0]] == "Ankle boot"
    labels = tmp_path / "in/train-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:-1])
    with pytest.raises(TreadleError, match="train-labels-idx1-ubyte is truncated"):
        prepare(tmp_path)
    shutil.copy(tmp_path / "in/t10k-labels-idx1-ubyte", labels)
    with pytest.raises(TreadleError, match="1,000 labels for 5,000 images"):
        prepare(tmp_path)


def test_a_torchvision_data_set_equals_its_idx_files(tmp_path, monkeypatch):
    from torchvision.datasets import FashionMNIST

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FashionMNIST, "mirrors", [])  # it finds its files, and must not fetch any
    unpack_sample(tmp_path / ".treadle/downloads/FashionMNIST/raw")
    fetched = prepare(tmp_path, torchvision="FashionMNIST")
    shipped = images.prepare(SAMPLE, Data(), tmp_path / "idx")
    assert fetched.manifest == shipped.manifest
    for name in ("identity", "targets", "role", "inputs"):
        np.testing.assert_array_equal(fetched[name], np.roll(shipped[name], -1000, axis=0))
    with pytest.raises(TreadleError, match="Did you mean 'CIFAR10'"):
        prepare(tmp_path, torchvision="CIFAR-10")


@pytest.mark.parametrize(
    ("places", "classes", "roles"),
    [
        (["test_set/cat", "training_set/cat", "training_set/dog"], ["cat", "dog"], [2, 0, 0]),
        (["test_tube", "train_station"], ["test_tube", "train_station"], [0, 0]),
        (["train_door/old", "train_seat/old"], ["train_door", "train_seat"], [0, 0]),
        (["port/old", "train_station/old"], ["port", "train_station"], [0, 0]),
    ],
)
def test_split_folders_with_longer_names_are_told_from_classes(tmp_path, places, classes, roles):
    for place in places:
        save(tmp_path / "in", f"{place}/1.png")
    prepared = prepare(tmp_path)
    assert (prepared.manifest["classes"], prepared["role"].tolist()) == (classes, roles)
