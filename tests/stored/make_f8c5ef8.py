"""Writes f8c5ef8.tar.xz: a workspace, a serving directory and a bucket's objects, as commit f8c5ef8 wrote them.

    python tests/stored/make_f8c5ef8.py CHECKOUT_OF_THAT_COMMIT

It needs `minio` on the PATH. It also needs root and `unshare`, because it runs under a made-up path and host name,
which the files then contain.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec
from PIL import Image

PROJECT = Path("/example/project")
BUCKET = "example"
BUCKET_SERVING_DIR = f"s3://{BUCKET}/prod"
CONFIG = """recipe: dense
data: images.zip
serving_dir: prod
model: {units: [24]}
preprocess: {size: 8}
train: {epochs: 1, learning_rate: 0.002, precision: float32}
"""
MORE_EPOCHS = "--set train.epochs=15"
IN_BUCKET = f"--set name=remote --set serving_dir={BUCKET_SERVING_DIR}"
COMMANDS = [
    "run config.yaml",
    f"run config.yaml {MORE_EPOCHS}",
    "models rollback --name classifier --reason complaints",
    f"run config.yaml {MORE_EPOCHS}",
    f"run config.yaml {IN_BUCKET}",
    f"run config.yaml {IN_BUCKET} {MORE_EPOCHS}",
    "models rollback --name remote --reason complaints",
]


def write_images() -> None:
    """Writes images.zip. One image is large enough for the cache of decoded images."""
    from tests.helpers import write_digit_directories

    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(PROJECT / "images.zip", "w") as archive:
        root = write_digit_directories(Path(directory), ["zero", "one", "two", "three", "four"], stop=1000)
        with Image.open(root / "zero/0.png") as image:
            image.resize((56, 56), Image.Resampling.NEAREST).convert("RGB").save(root / "zero/0.bmp")
        (root / "zero/0.png").unlink()
        for file in sorted(root.glob("*/*")):
            archive.write(file, file.relative_to(root))


@contextmanager
def run_minio() -> Iterator[None]:
    """Runs MinIO on loopback, and sets its address and credentials in os.environ."""
    from tests.long.servers import find_free_port, wait_for_port

    port = find_free_port()
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(MINIO_ROOT_USER="example", AWS_ACCESS_KEY_ID="example")
    os.environ.update(MINIO_ROOT_PASSWORD="example-password", AWS_SECRET_ACCESS_KEY="example-password")
    os.environ.update(MINIO_UPDATE="off", MINIO_BROWSER="off")
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(["minio", "server", "--quiet", f"--address=127.0.0.1:{port}", directory]) as server,
    ):
        try:
            wait_for_port(port)
            yield
        finally:
            server.terminate()


def main(checkout: str) -> None:
    sys.path.insert(0, checkout)
    from tests.helpers import VISIONGATE_EXECUTABLE

    PROJECT.mkdir(parents=True)
    write_images()
    (PROJECT / "config.yaml").write_text(CONFIG)
    with run_minio(), tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": checkout, "XDG_CACHE_HOME": cache}
        store = fsspec.filesystem("s3", use_listings_cache=False)
        store.mkdir(BUCKET)
        for command in COMMANDS:
            arguments = ["unshare", "--uts", "sh", "-c", f"hostname example && {VISIONGATE_EXECUTABLE} {command}"]
            subprocess.run(arguments, cwd=PROJECT, env=environment, check=True)
        for key in store.find(BUCKET):
            file = PROJECT / "objects" / key
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(store.cat_file(key))
    (PROJECT / "workspace/visiongate.log").unlink()  # It contains the paths of the installed libraries.
    with tarfile.open(Path(__file__).with_name("f8c5ef8.tar.xz"), "w:xz", preset=9) as archive:
        archive.add(PROJECT, "project")
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
