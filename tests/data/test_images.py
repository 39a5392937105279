import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from keras_corel.data.images import as_images, list_images, open_image

pytestmark = pytest.mark.one_backend


def make_reference_pixels():
    """Return a black image with one white corner, which makes any rotation detectable."""
    pixels = np.zeros((32, 48, 3), "uint8")
    pixels[:16, :16] = 255
    return pixels


def rotate_with_exif(image):
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = 6
    return image.rotate(90, expand=True), {"exif": exif}


def make_transparent_corner(image):
    """Return a black image whose corner is transparent, and empty save options."""
    return Image.fromarray(
        np.dstack([0 * make_reference_pixels(), 255 - make_reference_pixels()[..., 0]])
    ), {}


IMAGE_CONVERTERS = {
    "grey.png": lambda image: (image.convert("L"), {}),
    "palette.gif": lambda image: (image.convert("P"), {}),
    "one_bit.bmp": lambda image: (image.convert("1"), {}),
    "cmyk.jpg": lambda image: (image.convert("CMYK"), {}),
    "rotated.jpg": rotate_with_exif,
    "rotated.tiff": rotate_with_exif,
    "transparent.png": make_transparent_corner,
    "transparent_grey.png": lambda image: (make_transparent_corner(image)[0].convert("LA"), {}),
    "16_bit.png": lambda image: (
        Image.fromarray(make_reference_pixels()[..., 0].astype("uint16") * 256 + 255),
        {},
    ),
    "lossless.webp": lambda image: (image, {"lossless": True}),
}


@pytest.mark.parametrize("file_name", IMAGE_CONVERTERS)
def test_file_of_any_mode_decodes_to_the_reference_image(file_name, tmp_path):
    image, save_options = IMAGE_CONVERTERS[file_name](Image.fromarray(make_reference_pixels()))
    image.save(path := tmp_path / file_name, **save_options)
    with Image.open(path) as opened_image:
        for source in (
            path,
            str(path),
            path.read_bytes(),
            io.BytesIO(path.read_bytes()),
            opened_image,
        ):
            np.testing.assert_allclose(
                open_image(source, 0, 64), make_reference_pixels().astype(int), atol=3
            )


def test_array_of_any_dtype_converts_to_the_reference_image():
    rgb, grey = make_reference_pixels(), make_reference_pixels()[..., 0]
    for source in (
        rgb / 255,
        rgb * 1.0,
        rgb.astype(int),
        grey,
        grey[..., None],
        grey > 0,
        rgb.tolist(),
    ):
        np.testing.assert_array_equal(open_image(source, 0, 64), rgb)
    inputs = (rgb, np.stack([grey] * 5), [rgb, grey])
    assert [len(as_images(images)) for images in inputs] == [1, 5, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_reference_pixels() / 127.5 - 1, "index 4.*from -1 to 1"),
        (make_reference_pixels().transpose(2, 0, 1), "channels last"),
        (None, "index 4: it is None"),
        ("missing.jpg", "'missing.jpg'"),
        (b"not an image", "index 4"),
    ],
)
def test_unreadable_image_error_names_the_source_and_cause(source, message):
    with pytest.raises(ValueError, match=message):
        open_image(source, 4, 64)


def test_list_images_skips_hidden_and_non_image_files(tmp_path):
    image_names = ["b/deep/1.JPG", "b/phone.heic", "é a/2.png", "top.jpeg"]
    for file_name in [
        *image_names,
        ".git/3.png",
        "b/._1.jpg",
        "b/.DS_Store",
        "b/Thumbs.db",
        "b/notes.txt",
    ]:
        (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file_name).touch()
    paths, labels = list_images(tmp_path)
    assert paths == sorted(tmp_path / file_name for file_name in image_names) and labels == [
        "b",
        "b",
        None,
        "é a",
    ]
