"""Fits on a directory with one subdirectory per class, and sorts copies of new photos likewise.

In the checkout, run `pip install ".[hub]"` and `python -m examples.photo_sorter SORTED NEW`. It
downloads the image encoders, 190 MB.
"""

import argparse
import shutil
from pathlib import Path

import keras_corel as kc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sorted", type=Path, help="a directory with one subdirectory per class")
    parser.add_argument("new", type=Path, help="a directory of photos to sort")
    parser.add_argument("--out", type=Path, default=Path("output"))
    args = parser.parse_args()

    sorter = kc.CorelImageClassifier(random_state=0).fit(args.sorted)
    photos, _ = sorter.list_folder(args.new)
    result = sorter.answer(photos)
    for index, photo in enumerate(photos):
        known = result.known is None or result.known[index]
        directory = Path("sorted", result.label[index]) if known else Path("none of these")
        copy = args.out / directory / photo.relative_to(args.new)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, copy)
        print(f"{photo} -> {directory} ({result.confidence[index]:.0%})")
    sorter.save(args.out / "sorter.keras")


if __name__ == "__main__":
    main()
