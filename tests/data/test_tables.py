import pytest

from jaxcnn import JaxcnnError
from jaxcnn.data import load, load_held_out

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
    assert read("id,kg\n1,1.5\n2,1.50\n10,2") == {1: 1.5, 2: 1.5, 10: 2}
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


@pytest.mark.parametrize("name", ["image", "image_id", "File name"])
def test_row_numbers_do_not_stand_in_for_numeric_image_names(read, name):
    rows = "\n1,10,cat\n2,1,dog\n10,2,dog"
    assert read(f"id,{name},label{rows}") == {10: "cat", 1: "dog", 2: "dog"}
    with pytest.raises(JaxcnnError, match=r"'id', 'scan' .* could name the images"):
        read(f"id,scan,label{rows}")


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("Usage", "Training", "PublicTest"),
        ("dataset", "train", "test"),
        ("data_split", "TRAIN", "TEST"),
        ("use", "train", "test"),
        ("is_test", "False", "True"),
        ("is_train", "1", "0"),
    ],
)
def test_test_rows_are_never_trained_on(read, header, train, test):
    assert read(f"file,pet,{header}\n1,cat,{train}\n2,dog,{train}\n10,cat,{test}") == {1: "cat", 2: "dog"}


def test_a_column_of_sources_is_no_split(read):
    assert len(read("file,label,dataset\n1,cat,voc\n2,dog,coco\n10,cat,voc")) == 3


@pytest.mark.parametrize(("one", "two"), [("01", "1"), ("3E1", "30"), ("1.1", "1.10"), ("CO", "Co")])
def test_labels_that_look_alike_are_not_merged_unasked(read, one, two):
    files = {f"{index}.png": index for index in range(4)}
    text = f"0.png,{one}\n1.png,{two}\n2.png,{one}\n3.png,{two}"
    with pytest.raises(JaxcnnError, match="one or two"):
        read(text, files)
    assert read(text, files, task="classification") == {0: one, 1: two, 2: one, 3: two}


def test_what_is_missing_depends_on_the_other_labels(read):
    for labels in ("0", "1"), ("cat", "dog"):
        with pytest.raises(JaxcnnError, match=r"line 3: 10\.png has no label"):
            read("1.png,{}\n2.png,{}\n10.png,NA".format(*labels))
    assert read("1.png,EU\n2.png,NA\n10.png,EU") == {1: "EU", 2: "NA", 10: "EU"}
    assert read("1.png,+\n2.png,-\n10.png,+") == {1: "+", 2: "-", 10: "+"}


@pytest.fixture
def table(make_images):
    """The names of a table's outputs, and its targets for the images 1, 10 and 2."""

    def read(text, **options):
        (make_images(FILES) / "labels.csv").write_text(text)
        data = load(make_images({}), validation=0, **options)
        return data.task.kind, dict(zip(data.task.names, data.train.targets.T.tolist(), strict=True))

    return read


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("file,labels\n1,scab rust\n2,scab\n10,rust", None),
        ("file,tags\n1,Scab | rust\n2,scab\n10,rust", "multilabel"),
        ('file,tags\n1,"scab, rust"\n2,scab\n10,rust', None),
        ("file;tags\n1;['scab', 'rust']\n2;['scab']\n10;['rust']", None),
        ("file,scab,rust\n1,1,1\n2,1,0\n10,0,1", None),
        ("id,file,scab,rust\n1,1,True,yes\n2,2,TRUE,no\n3,10,False,yes", None),
        ("file,scab,rust\n1,x,x\n2,x,\n10,,x", None),
        ("file,scab,rust\n1,1,1\n2,1,-1\n10,-1,1.0", None),
        ("file,label\n1,scab\n2,scab\n10,rust\n1,rust", "multilabel"),
    ],
)
def test_the_forms_of_several_labels(table, text, task):
    kind, targets = table(text, task=task)
    assert (kind, {name.lower(): y for name, y in targets.items()}) == (
        "multilabel",
        {"scab": [1, 0, 1], "rust": [1, 1, 0]},
    )


def test_an_empty_cell_has_no_tags_and_a_label_in_a_row_of_its_own_keeps_its_spaces(table):
    assert table("file,tags\n1,a;b\n2,\n10,b", task="multilabel")[1] == {"a": [1, 0, 0], "b": [1, 1, 0]}
    rows = "1.png,leaf spot\n1.png,rust\n2.png,rust\n10.png,rust"
    assert table(rows, task="multilabel")[1] == {"leaf spot": [1, 0, 0], "rust": [1, 1, 1]}
    with pytest.raises(JaxcnnError, match='set task to "multilabel"'):
        table(rows)


def test_names_of_several_words_are_classes_or_a_doubt(read):
    assert read("1,polo shirt\n2,shirt\n10,hat")[1] == "polo shirt"
    assert read("1,[red]\n2,blue\n10,blue")[1] == "[red]"
    with pytest.raises(JaxcnnError, match="one label or several"):  # the stray comma parts nothing
        read('1,a\n2,b\n10,a b\n3,"a, c"\n4,b c', FILES | {"images/3.png": 3, "images/4.png": 4})
    combinations = "1,red hat\n2,red shirt\n10,hat shirt"
    with pytest.raises(JaxcnnError, match="one label or several"):
        read(combinations)
    assert read(combinations, task="classification")[1] == "red hat"


def test_one_hot_columns_are_classes(read):
    assert read("file,Cat,Dog\n1,1,0\n2,0,1\n10,1,0") == {1: "Cat", 2: "Dog", 10: "Cat"}


def test_several_named_values(table):
    expected = ("regression", {"x": [3, 7, 5], "y": [4, 8, 6]})
    assert table("file,x,y\n1,3,4\n2,5,6\n10,7,8") == expected
    assert (
        table("file,y,n,x\n1,4,0,3\n2,6,0,5\n10,8,0,7", label_column=["x", "y"], task="regression")
        == expected
    )
    assert table("file,Kg,m\n1,0.5,4\n2,5,6.5\n10,7,8")[1] == {"Kg": [0.5, 7, 5], "m": [4, 8, 6.5]}
    with pytest.raises(JaxcnnError, match="label_column"):
        table("file,width,y\n1,3,4\n2,5,6\n10,7,8")
    assert table("file,x,y\n-,(px),(px)\n1.png,3,4\n2.png,5,6\n10.png,7,8") == expected
    with pytest.raises(JaxcnnError, match="'lost' is no plain number"):
        table("file,x,y\n1,3,4\n2,5,lost\n10,7,8")
    with pytest.raises(JaxcnnError, match="line 3: 2 has no label"):
        table("file,x,y\n1,3,4\n2,5,NA\n10,7,8")


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_columns_map_to_a_models_outputs_by_name(make_images, task):
    root = make_images(FILES)
    (root / "labels.csv").write_text("file,a,b\n1,1,0\n2,1,1\n10,0,1")
    data = load(root, validation=0, task=task)
    (root / "labels.csv").write_text("file,b,a\n1,0,1\n2,1,1\n10,1,0")
    assert load_held_out(root, data.preprocessing, data.task).targets.tolist() == [[1, 0], [0, 1], [1, 1]]
    (root / "labels.csv").write_text("file,c,a\n1,0,1\n2,1,1\n10,1,0")
    with pytest.raises(JaxcnnError, match="'c'"):
        load_held_out(root, data.preprocessing, data.task)
