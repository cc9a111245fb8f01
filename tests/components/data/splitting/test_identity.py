import hashlib

import numpy as np
from PIL import Image

from components.data.images.perceptual_hash import compute_perceptual_hashes, get_dihedral_hashes
from components.data.splitting.ledger import Ledger
from components.findings import SPLITS
from tests.components.data.audit_helpers import run_audit
from tests.helpers import make_image, save_image, write_class_directories


def test_release_without_ledger_excludes_learned_images_from_test(tmp_path):
    data_directory = write_class_directories(tmp_path / "data", count=50)
    ids = run_audit(data_directory, tmp_path / "old").examples.ids(*SPLITS)
    learned_ids = np.sort(ids)[25:]  # The earliest releases split by sorted file id.
    Ledger(tmp_path / "new/ledger").merge_release_ledger({}, learned_ids)
    assert run_audit(data_directory, tmp_path / "new").is_test_image_learned(learned_ids).sum() <= 1


def test_reencoded_training_image_in_supplied_test_split_is_marked_learned(tmp_path):
    train_directory = write_class_directories(tmp_path / "data/train")
    test_directory = write_class_directories(tmp_path / "data/test", count=5, seed=1)
    learned_ids = run_audit(tmp_path / "data", tmp_path).learned_ids
    resized_image = Image.open(train_directory / "cat/3.png").resize((48, 48))
    moved_path = save_image(resized_image, test_directory / "cat/moved.jpg")
    (train_directory / "cat/3.png").unlink()
    result = run_audit(tmp_path / "data", tmp_path)
    test_paths = result.examples.columns("test", "path")["path"]
    assert list(test_paths[result.is_test_image_learned(learned_ids)]) == [str(moved_path)]


def test_metadata_change_preserves_splits_and_training_digest_without_ledger(tmp_path):
    for index in range(60):
        save_image(make_image(index), tmp_path / "data" / "ab"[index % 2] / f"{index}.jpg")
    original_result = run_audit(tmp_path / "data", tmp_path / "first")
    for path in tmp_path.glob("data/*/*"):
        path.write_bytes(b"\xff\xd8\xff\xfe\x00\x06text" + path.read_bytes()[2:])  # Inserts a JPEG comment.
    result = run_audit(tmp_path / "data", tmp_path / "second")
    assert result.get_splits() == original_result.get_splits()
    assert result.summary.training_digest == original_result.summary.training_digest


def test_cache_token_changes_only_after_another_audit(tmp_path):
    tokens = [Ledger(tmp_path).get_or_create_cache_token(audit_key) for audit_key in "aaba"]
    assert tokens[0] == tokens[1] != tokens[3]


def test_second_audit_queries_only_new_images(tmp_path):
    data_directory = write_class_directories(tmp_path / "data")
    assert run_audit(data_directory, tmp_path).summary.pictures_searched == 40
    save_image(Image.open(data_directory / "cat/0.png").crop((1, 1, 32, 32)), data_directory / "cat/cropped.png")
    result = run_audit(data_directory, tmp_path)
    assert result.summary.pictures_searched == 1
    assert len(result.paths_by_kind["duplicate"]) == 2


def test_perceptual_hash_is_stable_and_equivariant_to_orientation():
    luma = np.frombuffer(hashlib.shake_256(b"picture").digest(1024), np.uint8).reshape(1, 32, 32)
    hashes = compute_perceptual_hashes(luma)
    assert hashes.tobytes().hex() == "746b765963c9c6c84b43badabde7dfa40d4f11da7168665769bdffa02867f35c"
    dihedral_hashes = [oriented_hashes.tolist() for oriented_hashes in get_dihedral_hashes(hashes)]
    for transformed_luma in (luma[..., ::-1], np.rot90(luma, 1, (1, 2)), luma.transpose(0, 2, 1)):
        assert compute_perceptual_hashes(transformed_luma).tolist() in dihedral_hashes
