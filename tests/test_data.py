import numpy as np
import pytest
import torch
from PIL import Image

import lpaa
from lpaa.data.images import read_image, to_levels


def load(folder, text, name="labels.csv", **options):
    (folder / name).write_bytes(text.encode())
    return lpaa.load_data(folder, **options)


def test_transferattack_labels_count_from_0_and_nips_labels_from_1(tmp_path):
    plain = load(tmp_path, "filename,label,targeted_label\nsub/a.1.jpg,7,9\n")
    (tmp_path / "labels.csv").unlink()
    nips = load(tmp_path, "ImageId,URL,TrueLabel,TargetClass\n007e12,x,8,10\n", "images.csv")

    assert (plain.ids, nips.ids) == (["sub/a.1"], ["007e12"])
    assert plain.labels.tolist() == nips.labels.tolist() == [7]
    assert plain.targets.tolist() == nips.targets.tolist() == [9]


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,label\r\na.png,3\r\n",
        "Filename;Label\na.png;3,0\n;\n",
        "filename\tlabel\n\na.png\t3",
        'sep=,\n"label", "filename"\n 3.0 , "a.png"\n',
        ",filename,label\r0,./a.png,3\r",
        "filename,label\na.png,3E+00\nTotal,3\n",
        "File Name,Label\na.png,3.000000000000000000e+00\n",
    ],
)
def test_label_files_as_spreadsheets_save_them(tmp_path, text):
    data = load(tmp_path, text)

    assert (data.ids, data.labels.tolist()) == (["a"], [3])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,1\nA.jpg,2", "line 3: 'A' is on line 2 too"),
        ("../a.png,1", "not the name of a file below"),
        ("/a.png,1", "not the name of a file below"),
        ("a.png,cat\nb.png,2", "line 2: a class must be a whole number"),
        ("a.png,1.5", "whole number"),
        ("a.png,1.23E+03", "whole number"),
        ("a.png,", "has no label"),
        ("", "lists no images"),
    ],
)
def test_bad_rows_are_named(tmp_path, rows, message):
    with pytest.raises(lpaa.InputError, match=message):
        load(tmp_path, f"filename,label\n{rows}\n")


def test_a_list_keeps_a_first_row_without_an_extension_and_drops_a_title(tmp_path):
    data = load(tmp_path, "ImageNet 2012\nval_01 4\nval_02.JPEG 7\n", "val.txt")

    assert (data.ids, data.labels.tolist()) == (["val_01", "val_02"], [4, 7])


def test_a_larger_sample_includes_a_smaller_one(data):
    images = lpaa.load_data(data / "images")

    assert set(images.sample(2, seed=1).ids) < set(images.sample(4, seed=1).ids)


def test_crop_keeps_the_centre_and_stretch_keeps_the_edges(tmp_path):
    pixels = np.zeros((10, 30), np.uint8)
    pixels[:, 10:20] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")

    assert (read_image(tmp_path / "a.png", (10, 10)) == 200).all()
    assert read_image(tmp_path / "a.png", (10, 10), "stretch")[0, 0, [0, 9]].tolist() == [0, 0]


def test_sixteen_bits_are_scaled_and_exif_is_turned_upright(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise
    Image.fromarray(np.array([[1, 2, 3]], np.uint8)).save(tmp_path / "side.png", exif=exif)

    assert read_image(tmp_path / "deep.png")[0].tolist() == [[0, 100, 255]]
    assert read_image(tmp_path / "side.png")[0].tolist() == [[1], [2], [3]]


def test_saving_rounds_and_then_holds_the_budget():
    adversarial = torch.tensor([100.6, 99.6, 102.6, 97.4]) / 255

    saved = to_levels(adversarial, torch.full((4,), 100, dtype=torch.uint8), 2.6 / 255)

    assert saved.tolist() == [101, 100, 102, 98]


@pytest.mark.parametrize("last", ["z", '5" wide'])
def test_a_stray_quote_never_swallows_the_rows_below(tmp_path, last):
    text = f'filename,label,note\na.png,1,"blurry\nb.png,0,y\nc.png,2,{last}\n'

    with pytest.raises(lpaa.InputError, match="line 2: a quote takes in the rows below it"):
        load(tmp_path, text)
    assert load(tmp_path, 'filename,label,note\na.png,1,"two\nlines"\nb.png,0,').ids == ["a", "b"]


@pytest.mark.parametrize(
    "notes", [('"big tv', "", 'screen 24"'), ("blurry", '"', '"'), ("", '"', "")]
)
def test_stray_quotes_that_pair_up_swallow_no_row(tmp_path, notes):
    text = "filename,label,note\na.png,1,{}\nb.png,0,{}\nc.png,2,{}\n".format(*notes)

    with pytest.raises(lpaa.InputError, match="a quote takes in the rows below it"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "notes",
    [
        ('"two\nlines"', '"Tom" the cat'),
        ('"blurry,\nsmall, dark, far"', '"Photo by Ann\nMarch 3, 2019"'),
        ('"flickr\n1,200 views"', '"[\n 10,\n 20\n]"'),
        ('"10,20,30,40\n50,60,70,80"', '"rare\nsold 1,200"'),
    ],
)
def test_a_note_may_have_several_lines(tmp_path, notes):
    text = "filename,label,note\na.png,1,{}\nb.png,0,{}\n".format(*notes)

    assert load(tmp_path, text).ids == ["a", "b"]


def test_a_note_of_several_lines_may_stand_before_the_label(tmp_path):
    text = 'filename,note,label\na.png,"two\nlines",1\nb.png,,0\n'

    assert load(tmp_path, text).ids == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        'note,filename,label\n"blurry,a.png,1\n"fine",b.png,0\n"ok",c.png,2',
        'filename,label,note\na,cat,"big tv\nb,dog,\nc,cat,screen 24"\n',
        'filename,label,note\na,1,"blurry\nb,0\nc,2\n',
        'filename,label,note\na.png,1,"big tv\nb.png,0\nc.png,2,screen 24",\n',
        'filename, label, note\na, 1, "\nb, 0, dark\nc, 2, "\n',
        'filename,label,note,checked\na,1,"\nb,0,dark\nc,2,"\n',
        'filename,label,note\na, 1, "x\nb, 2, y\nc, 0, z"\n',
        'filename,label,note\na,1,"x\nb,2"\nc,0\n',
    ],
)
def test_a_stray_quote_is_found_in_any_column_and_among_any_rows(tmp_path, text):
    with pytest.raises(lpaa.InputError, match="line 2: a quote takes in the rows below it"):
        load(tmp_path, text)


def test_a_label_beside_a_true_label_is_ambiguous(tmp_path):
    with pytest.raises(lpaa.InputError, match="both a label and a true label"):
        load(tmp_path, "filename,true_label,label\na.png,1,2\n")


def test_a_whole_path_wins_over_a_namesake_in_the_usual_folder(tmp_path):
    for folder in ("images", "other"):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / folder / "a.png")

    for name, found in [("other/a", "other/a"), ("images/a", "images/a"), ("gone/a", "images/a")]:
        (item,) = load(tmp_path, f"filename,label\n{name}.png,1\n")

        assert item.path == tmp_path / f"{found}.png"


@pytest.mark.parametrize(
    ("name", "text"),
    [("notes.txt", "a.png\tn01443537\t0\t32\n"), ("gt.txt", "a.png cat\n"), ("labels.json", "{}")],
)
def test_labels_in_an_unknown_layout_are_not_passed_over(tmp_path, name, text):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    assert not load(tmp_path, "a.png\n", "list.txt").is_labelled

    with pytest.raises(lpaa.InputError, match=f"{name}.*--labels none"):
        load(tmp_path, text, name)
