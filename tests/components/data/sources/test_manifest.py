import pytest

from components.data.config import ColumnsConfig
from components.data.sources.errors import SourceError
from components.data.sources.tables.manifest import read_manifest
from components.data.sources.tables.path_resolver import ImagePathResolver

STANDARD_CSV = "path,label,split,site\nimg/a.png,NA,train,north\nimg/b.png,007,test,south\n"


def parse_manifest(directory, content):
    file = directory / "table.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    records = read_manifest(file, ColumnsConfig(), ImagePathResolver(directory)).records
    return [(record.file, record.label, record.split, record.slices) for record in records]


@pytest.mark.parametrize(
    "content",
    [
        STANDARD_CSV,
        STANDARD_CSV.replace(",", ";"),
        STANDARD_CSV.replace(",", "\t"),
        STANDARD_CSV.replace(",", ", "),
        "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
        STANDARD_CSV.replace("path,label,split,site", "File Name,LABEL,Split,Site").replace("test", "Test"),
        STANDARD_CSV.replace("\n", "\n,,,\n\n"),
        STANDARD_CSV.replace("/", "\\"),
        "Exported images\n\n" + STANDARD_CSV,
    ],
)
def test_read_manifest_accepts_common_csv_dialects(tmp_path, content):
    assert parse_manifest(tmp_path, content) == [
        (str(tmp_path / "img/a.png"), "NA", "train", '{"site": "north"}'),
        (str(tmp_path / "img/b.png"), "007", "test", '{"site": "south"}'),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("path,label\na.png,\n", "line 2: the label is empty"),
        ("path,label\na.png,cat\n,dog\n", "line 3: the path is empty"),
        ("path,label\na.png,cat,big\n", "line 2: more cells"),
        ("path,label,split\na.png,cat,holdout\n", "line 2: the split 'holdout'"),
        ("path,label,Label\na.png,cat,dog\n", "two columns"),
        ('path,label\na.png,"cat\nb.png,dog\n', "Close its quote"),
        ("path,label\na.png,café\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_read_manifest_rejects_invalid_csv(tmp_path, content, message):
    with pytest.raises(SourceError, match=message) as error_info:
        parse_manifest(tmp_path, content)
    assert error_info.value.path == tmp_path / "table.csv"
