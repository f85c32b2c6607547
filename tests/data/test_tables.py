import pytest

from jaxcnn import JaxcnnError
from jaxcnn.data import load

FILES = {"images/1.png": 1, "images/2.png": 2, "images/10.png": 10}


@pytest.fixture
def read(make_images, contents):
    def read(text, files=FILES, **options):
        root = make_images(files)
        (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        data = load(root, validation=0, **options)
        return contents(data.train, data.classes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n10.png,cat\n2.png,dog\n1.png,cat\n",
        "10.png,cat\n2.png,dog\n1.png,cat",
        "\ufeffLabel;Image\r\ncat;10.PNG\r\n\r\n;\r\ndog;2.png\r\ncat;1.png\r\n",
        "Our pets, March 2024\n\nid\tbreed\n10\tcat\n2\tdog\n1\tcat\nChecked by Jo\n",
        'path , pet,\n./images/10.png, "cat",\nimages\\2.png , dog,\nC:\\pets\\images\\1.png,cat,\n',
        ",file,width,class\n1,10.png,8,cat\n2,2.png,8,dog\n10,1.png,8,cat\n",
        "file,label\n10.png,cat\n10.png,cat\nfile,label\n2.png,dog\n1.png,cat\n",
        "file,pet,notes\n10.png,cat,\n2.png,dog,blurred\n1.png,cat,\n",
        "10.png cat\n2.png dog\n1.png cat\n",
    ],
)
def test_rows_are_joined_by_file_name(read, text):
    assert read(text) == {1: "cat", 2: "dog", 10: "cat"}


def test_spellings_of_one_label(read):
    assert read("1,cat\n2,dog\n10,Cat") == {1: "Cat", 2: "dog", 10: "Cat"}
    assert read("1.png,3.0\n2.png,4.0\n10.png,3") == {1: "3", 2: "4", 10: "3"}
    assert read("1,a cat\n2,dog\n10,a\xa0cat") == {1: "a cat", 2: "dog", 10: "a cat"}
    assert read("1,a\n2,A\n10,a") == {1: "a", 2: "A", 10: "a"}


def test_values_to_regress_on(read):
    assert (
        read("id,kg\n1,1.5\n2,-2\n10,1e1")
        == read("id;kg\n1;1,5\n2;\N{MINUS SIGN}2\n10;10")
        == {1: 1.5, 2: -2, 10: 10}
    )
    assert read("id,age\n1,30\n2,41\n10,30", regression=True) == {1: 30, 2: 41, 10: 30}


def test_choosing_the_label_column(read):
    text = "file,Pet,colour\n1.png,cat,red\n2.png,dog,red\n10.png,cat,tan"
    with pytest.raises(JaxcnnError, match="label_column"):
        read(text)
    with pytest.raises(JaxcnnError, match="Did you mean 'colour'"):
        read(text, label_column="color")
    assert read(text, label_column="Pet") == {1: "cat", 2: "dog", 10: "cat"}


def test_unmatched_rows_are_reported(read, caplog):
    text = "file,label\n7.png,cat\n1.png,cat\n2.png,dog\n10.png,\n"
    with pytest.raises(JaxcnnError, match=r"line 2: 7\.png has no image.*line 5: 10\.png has no label"):
        read(text)
    assert read(text, skip_bad=True) == {1: "cat", 2: "dog"}
    assert "7.png" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.png,cat\n2.png,dog\n1.png,dog", "line 3.*listed as both"),
        ("id;kg\n1;1,500\n2;2,250\n10;7", "decimals or thousands"),
        ("id;kg\n1;1.500\n2;2,5\n10;7", "decimals or thousands"),
        ("file,label\n", r"no row of 'labels\.csv'"),
        ("id,kg\n1,1.5\n2,2.5\n10,heavy", "'heavy' is no plain number"),
        ("file,kg\n1.png,1\n2.png,2,5\n", "line 3 has more cells"),
        ("file,label,split\n1.png,cat,holdout\n", "'holdout' must be"),
        ("1.png,caf\xe9\n2.png,tea".encode("cp1252"), "UTF-8"),
    ],
)
def test_ambiguous_tables_are_refused(read, text, message):
    with pytest.raises(JaxcnnError, match=message):
        read(text)


def test_a_name_must_be_one_image(read, tmp_path):
    files = {"images/a/1.png": 1, "images/b/1.png": 2}
    assert read("a/1.png,cat\nb/1.png,dog", files) == {1: "cat", 2: "dog"}
    with pytest.raises(JaxcnnError, match="could be"):
        read("1.png,cat", files)
    with pytest.raises(JaxcnnError, match=r"c/1\.png has no image"):
        read("a/1.png,cat\nc/1.png,dog", files)


def test_a_table_beside_class_folders(read, tmp_path):
    files = {"cat/1.png": 1, "dog/2.png": 2}
    assert read("1.png,cat\n2.png,dog", files) == {1: "cat", 2: "dog"}
    with pytest.raises(JaxcnnError, match="could be the labels"):
        read("1.png,young\n2.png,old", files)
    assert load(tmp_path / "labels.csv", validation=0).classes == ("old", "young")


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "1.png,a\n2.png,b", "test.csv": "1.png,b", "sample_submission.csv": "1.png,a"},
        {"train/metadata.csv": "1.png,a\n2.png,b", "test/metadata.csv": "1.png,b"},
        {"all.csv": "train/1.png,a\ntrain/2.png,b\ntest/1.png,b"},
        {"all.csv": "file,label,split\n1.png,a,Train\n2.png,b,train\n1.png,b,test"},
    ],
)
def test_splits_that_reuse_file_names(make_images, contents, tables):
    root = make_images({"train/1.png": 1, "train/2.png": 2, "test/1.png": 3})
    for name, text in tables.items():
        (root / name).write_text(text)
    data = load(root, validation=0)
    assert contents(data.train, data.classes) == {1: "a", 2: "b"}
    assert contents(data.test, data.classes) == {3: "b"}
    (root / "train/1.png").unlink()
    with pytest.raises(JaxcnnError, match="has no image"):  # the test image must not stand in
        load(root)
