"""Every layout of docs/data.md, found without options."""

import json
import unicodedata

import pytest
from helpers import write_colour
from timm.data import ImageNetInfo
from torchvision.datasets import ImageFolder

import lpaa
from lpaa.data.numbering import imagenet_ids, imagenet_names


def tree(folder, *images, **texts):
    for name in images:
        write_colour(folder / name, 0)
    for name, text in texts.items():
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return folder


def read(folder, **options):
    data = lpaa.load_data(folder, **options)
    assert all(item.path.is_file() for item in data)
    return dict(zip(data.ids, data.labels.tolist(), strict=True))


def test_nips_counts_from_1_whatever_its_file_is_called(tmp_path):
    text = 'ImageId,URL,TrueLabel,TargetClass,Author\n0012e3,u,306,779,"Doe, J"\n'
    tree(tmp_path, "images/0012e3.png", renamed_csv=text, categories_csv="CategoryId,Name\n1,a\n")

    data = lpaa.load_data(tmp_path)

    assert (data.ids, data.labels.item(), data.targets.item()) == (["0012e3"], 305, 778)
    assert "counted from 1" in data.summary()


@pytest.mark.parametrize("given", [".", "val_rs"])
@pytest.mark.parametrize(("label", "expected"), [(880, 879), (0, 0)])
def test_val_rs_counts_from_1_unless_it_has_a_0(tmp_path, given, label, expected):
    tree(tmp_path, "val_rs/a.JPEG", val_rs_csv=f"filename,label\r\na.JPEG,{label}\r\n")

    assert read(tmp_path / given) == {"a": expected}


@pytest.mark.parametrize("given", [".", "val"])
def test_wordnet_folders_are_looked_up_and_not_numbered(tmp_path, given):
    tree(tmp_path, "val/n01443537/a.JPEG", "val/n01751748/a.JPEG")

    assert read(tmp_path / given) == {"n01443537/a": 1, "n01751748/a": 65}


def test_imagenets_lists_are_timms():
    info = ImageNetInfo()

    assert list(imagenet_ids()) == info.label_names()
    assert imagenet_names() == info.label_descriptions()


@pytest.mark.parametrize("given", [".", "ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_file_with_some_of_its_images(tmp_path, given):
    text = (
        "ImageId,PredictionString\nv2,n03995372 85 1 499 272 \nv9,n01440764 1 1 2 2\nv1,n02119789\n"
    )
    images = (f"ILSVRC/Data/CLS-LOC/val/v{number}.JPEG" for number in (1, 2))
    tree(tmp_path, *images, LOC_val_solution_csv=text, LOC_train_solution_csv=text)

    assert read(tmp_path / given) == {"v2": 740, "v1": 278}


@pytest.mark.parametrize(
    "line", ["a b.JPEG 65", "val/a b.JPEG\t65 ", "./a b.jpg  65", "a b.JPEG,65"]
)
def test_lists_without_a_header(tmp_path, line):
    tree(tmp_path, "val/a b.JPEG", val_txt=f"{line}\n\n", README_txt="Some 2\nwords")

    assert read(tmp_path) == read(tmp_path / "val") == {"a b": 65}


@pytest.mark.parametrize("name", ["ILSVRC2012_validation_ground_truth.txt", "val.txt"])
def test_the_devkits_ground_truth_is_refused(tmp_path, name):
    (tree(tmp_path, "a.JPEG") / name).write_text("490\n361\n171\n")

    for labels in (None, tmp_path / name):
        with pytest.raises(lpaa.InputError, match="devkit's own class order"):
            lpaa.load_data(tmp_path, labels)


def test_class_folders_are_numbered_as_torchvision_does(tmp_path):
    tree(tmp_path, "ant/1.png", "Zebra/1.png", "10/deep/1.PNG", "2/1.png")
    theirs = ImageFolder(tmp_path)
    tree(tmp_path, ".hidden/1.png", "__MACOSX/1.png", "ant/._1.png")

    data = lpaa.load_data(tmp_path)

    assert [*zip((item.file for item in data), data.labels.tolist(), strict=True)] == theirs.samples
    assert "10=0, 2=1, Zebra=2, ant=3" in data.summary()


def test_folders_of_numbers_are_not_guessed_without_a_model(tmp_path):
    tree(tmp_path, "10/a.png", "2/a.png")

    with pytest.raises(lpaa.InputError, match="may be the classes themselves"):
        read(tmp_path)
    assert read(tmp_path, label_base=0) == {"10/a": 10, "2/a": 2}
    assert read(tmp_path, classes="sorted") == {"10/a": 0, "2/a": 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffdog\r\nfox \r\ncat\r\n\r\n"),
        ("names.json", json.dumps(["dog", "fox", "cat"])),
        ("names.json", json.dumps({"cat": 2, "dog": 0})),
        ("names.json", json.dumps({"2": "cat", "0": "dog"})),
    ],
)
def test_stated_classes(tmp_path, name, text):
    (tree(tmp_path, "cat/a.png", "dog/a.png") / name).write_bytes(text.encode())

    assert read(tmp_path, classes=tmp_path / name) == {"cat/a": 2, "dog/a": 0}


def test_a_table_of_class_names_beside_class_folders(tmp_path):
    tree(tmp_path, "0/a.png", "1/a.png", labels_csv="ClassId,Name\n0,Stop\n1,Yield\n")

    assert read(tmp_path) == {"0/a": 0, "1/a": 1}


def test_labels_in_words(tmp_path):
    tree(tmp_path, "a.png", "b.png", labels_csv="image,class\nb.png,dog\na.png,cat\n")

    assert read(tmp_path) == {"a": 0, "b": 1}


def test_an_unlabelled_folder_is_sorted_and_passes_over_other_files(tmp_path):
    tree(tmp_path, "b.JPG", "a.webp", ".c.png", "run/images/a.png", notes_txt="Taken in May")
    (tmp_path / "run/.lock").touch()
    (tmp_path / "loop").symlink_to(tmp_path)

    data = lpaa.load_data(tmp_path)

    assert (data.ids, data.is_labelled) == (["a", "b"], False)


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("a.JPEG", "a.png"),
        ("A.PNG", "a.png"),
        ("a", "a.jpg"),
        ("images\\sub\\a.png", "sub/a.png"),
        ("a.png", "sub/a.png"),
        ("a\u00a0b.png", "a b.png"),
        ("é.png", unicodedata.normalize("NFD", "é.png")),
    ],
)
def test_a_name_finds_its_file(tmp_path, written, stored):
    tree(tmp_path, f"images/{stored}", labels_csv=f"filename,label\n{written},3\n")

    assert read(tmp_path) == {stored.rpartition(".")[0]: 3}


def test_another_encoding_matters_only_in_a_name(tmp_path):
    labels = tree(tmp_path, "a.png") / "labels.csv"
    labels.write_bytes("filename,label,author\na.png,3,Zoë\n".encode("cp1252"))
    assert read(tmp_path) == {"a": 3}

    for encoding in ("cp1252", "utf-16"):
        labels.write_bytes("filename,label\né.png,3\n".encode(encoding))
        with pytest.raises(lpaa.InputError, match="UTF-8"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("images", "texts", "message"),
    [
        (["a.png", "a.jpg"], {}, "is the id of"),
        (["a.png", "cat/b.png"], {}, "both in folders"),
        (["train/cat/a.png", "val/cat/a.png"], {}, "holds the splits"),
        (["a.png"], {"truth_csv": "photo,kind\na.png,3\n"}, "no header that lpaa knows"),
        (["a.png"], {"labels_csv": "file,label\na.png,3", "images_csv": "a.png,3"}, "Choose one"),
        (["x/a.png", "y/a.png"], {"labels_csv": "file,label\na.png,3"}, "may be x/a.png or y/a"),
        (["a.png"], {"labels_csv": "file,label,label\na.png,3,4"}, "two columns"),
        (["a.png"], {"labels_csv": "file,label\na.png,3,5"}, "more cells"),
        (["a.png"], {"labels_csv": "file,label\nC:\\a.png,3"}, "not the name of a file below"),
        (["a.png"], {"labels_csv": "file,label\nx/../../a.png,3"}, "not the name of a file below"),
        (["images/a.png"], {"labels_txt": "a.png cat"}, "no header that lpaa knows"),
        ([], {}, "holds no images"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, images, texts, message):
    with pytest.raises(lpaa.InputError, match=message):
        lpaa.load_data(tree(tmp_path, *images, **texts))


def test_a_label_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "labels.csv").open("wb") as file:
        file.truncate(300 * 2**20)

    with pytest.raises(lpaa.InputError, match="limit of 256 MB"):
        lpaa.load_data(tmp_path)


def test_a_table_that_nearly_follows_the_class_folders_needs_a_choice(tmp_path):
    files = [f"{name}/{number}.png" for name in ("cat", "dog") for number in range(3)]

    def write(*labels):
        rows = [f"{file},{label}" for file, label in zip(files, labels, strict=True)]
        return tree(tmp_path, *files, results_csv="\n".join(["filename,label", *rows]))

    for labels in ([1, 1, 1, 0, 0, 0], [0, 0, 1, 0, 0, 1]):
        assert [*read(write(*labels)).values()] == labels
    with pytest.raises(lpaa.InputError, match=r"line 4 has cat/2.*--labels folders"):
        lpaa.load_data(write(0, 0, 1, 1, 1, 1))
    assert read(tmp_path, labels=tmp_path / "results.csv")["cat/2"] == 1


@pytest.mark.parametrize(("numbers", "expected"), [((2, 1), [1, 0]), ((18, 17), [0, 1])])
def test_numbers_beside_names_give_classes_from_0(tmp_path, numbers, expected):
    text = "filename,label,category_id\na.png,cat,{}\nb.png,dog,{}\n".format(*numbers)

    assert [*read(tree(tmp_path, "a.png", "b.png", labels_csv=text)).values()] == expected


@pytest.mark.parametrize(("column", "expected"), [("class_id", [1, 1, 0]), ("category", [0, 1, 2])])
def test_only_their_own_column_of_numbers_may_merge_names(tmp_path, column, expected):
    text = f"filename,class,{column}\na.png,Dog,1.0\nb.png,dog,1.0\nc.png,fish,0.0\n"
    tree(tmp_path, "a.png", "b.png", "c.png", labels_csv=text)

    assert [*read(tmp_path).values()] == expected
