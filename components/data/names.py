"""Normalizes class names, and parses split names from the names of files and directories."""

import re
import unicodedata
from collections.abc import Collection

# The canonical split of each accepted spelling.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Words that describe a container of data, and not the content of the images.
_GENERIC_WORDS = {
    "data", "dataset", "set", "split", "image", "images", "img", "imgs", "photo", "photos", "pictures", "pics", "files",
    "samples", "jpg", "jpeg", "jpegs", "png", "part", "all", "folder", "public", "private",
}  # fmt: skip
_UNLABELED_NAMES = {
    "unlabeled", "unlabelled", "nolabel", "nolabels", "noclass", "notlabeled", "notlabelled", "unannotated", "untagged",
    "unclassified", "unsorted", "tosort", "tolabel", "tobelabeled", "tobelabelled",
}  # fmt: skip
# What pandas, SQL and spreadsheets write for a missing value. `NA` and `None` are often real classes.
_MISSING_VALUE_PATTERN = re.compile(r"nan|null|<na>|n/a|\?|#(n/a|value!|ref!|name\?|div/0!|num!|null!)", re.IGNORECASE)
_CLASS_WORDS = {"c", "n", "class", "label", "category", "grade", "level", "stage", "type", "digit"}
_COMPOUND_SPLIT_PATTERN = re.compile(
    rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(set|data|images|imgs|val|list|files|labels)(?![a-z])"
)


def make_printable(name: str) -> str:
    """Returns a file name with backslash escapes in place of any bytes that are not valid UTF-8."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def normalize_class_name(name: str) -> str:
    """Returns `name` as printable Unicode NFC, without leading or trailing whitespace."""
    return unicodedata.normalize("NFC", make_printable(name)).strip()


def split_words(name: str) -> list[str]:
    """Splits a name such as `seg_train2`, `TrainingSet` or `testset` into lowercase words, without digits."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", _COMPOUND_SPLIT_PATTERN.sub(r"\1 \2", spaced_name))


def find_split_token(name: str) -> str:
    """Returns the last split in a name such as `cifar10-train.tfrecord-00000` or `x_test`, or "" if it has none."""
    split_tokens = [word for word in split_words(name) if word in SPLIT_NAMES]
    return SPLIT_NAMES[split_tokens[-1]] if split_tokens else ""


def list_non_split_words(name: str) -> list[str]:
    """Returns the words of `name` that are neither split names nor generic words such as `data`."""
    return [word for word in split_words(name) if word not in SPLIT_NAMES and word not in _GENERIC_WORDS]


def parse_split_name(name: str) -> str:
    """Returns the split of a name such as `Test` or `training_set`, or "" if it has any other specific word."""
    return "" if list_non_split_words(name) else _find_unique_split(name)


def _find_unique_split(name: str) -> str:
    """Returns the only split in `name`, or "". `trainval` counts as train, and `train_test_split` has no split."""
    splits = {SPLIT_NAMES[word] for word in split_words(name) if word in SPLIT_NAMES}
    if splits == {"train", "validation"}:
        return "train"
    return splits.pop() if len(splits) == 1 else ""


def find_file_split(stem: str) -> str:
    """Returns the split of a table such as `train_labels` or `trainval`. `train_test_split` has none."""
    return _find_unique_split(stem) or ("" if "split" in split_words(stem) else find_split_token(stem))


def is_unlabeled_name(name: str) -> bool:
    """Returns whether a label or a directory's name, such as `#N/A` or `no_label`, means that there is no label."""
    words = list_non_split_words(name)
    has_unlabeled_words = "".join(words) in _UNLABELED_NAMES or not {"unlabeled", "unlabelled"}.isdisjoint(words)
    return has_unlabeled_words or bool(_MISSING_VALUE_PATTERN.fullmatch(name))


def are_batch_names(names: Collection[str]) -> bool:
    """Returns whether `names`, such as `batch0` and `batch1`, differ only in a number that is not a class's number."""
    words = {tuple(split_words(name)) for name in names}
    if len(words) != 1 or _CLASS_WORDS.intersection(*words):
        return False
    return words != {()} or all(re.match(r"\d{4}[-_.]?\d\d", name) for name in names)


def is_container_name(name: str) -> bool:
    """Returns whether a name, such as `images` or `data_part_2`, is too generic to be a class name."""
    words = split_words(name)
    return bool(words) and set(words) <= _GENERIC_WORDS and words not in (["all"], ["photo"], ["part"])


def infer_directory_splits(names: list[str]) -> dict[str, str]:
    """Maps each of the sibling `names` that denotes a split to that split.

    `seg_test` is a split next to `seg_train`, and `test_tube` is not. Exact split names take precedence, so
    `train_masks` and `train_valid` are not splits next to `train`.
    """
    exact_splits = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    # Names are grouped by their remaining words, such as ("seg",).
    splits_by_qualifier: dict[tuple[str, ...], dict[str, str]] = {(): dict(exact_splits)}
    for name in names:
        split = _find_unique_split(name)
        if split and split not in exact_splits.values():
            splits_by_qualifier.setdefault(tuple(list_non_split_words(name)), {})[name] = split
    if "train" in splits_by_qualifier[()].values():
        return splits_by_qualifier[()]
    complete_groups = [
        splits
        for splits in splits_by_qualifier.values()
        if "train" in splits.values() and len(set(splits.values())) > 1
    ]
    if len(complete_groups) == 1:
        return complete_groups[0]
    train_names = [name for name in names if _find_unique_split(name) == "train"]
    if exact_splits and len(train_names) == 1:
        return exact_splits | {train_names[0]: "train"}
    return exact_splits
