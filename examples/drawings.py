"""Little pictures for the digit examples, and the flag that they share."""

import argparse

import numpy as np

_SHEET = """
.######. ..#####. ...##... ...##... ..####.. ...###.. ...##... ........ ##....## .#....#. ######## .######.
.....##. .....##. ..###... ...##... .##..##. ..##.##. ...##... ...#.... .##..##. .##..##. ######## .#....#.
....##.. .....#.. ...##... ...##... .##..##. .##...#. ...##... ...#.... ..####.. ..####.. ##....## .#....#.
..#####. ...####. ...##... ...##... .##..##. .##...#. ######## .######. ...##... ...##... ##....## .#....#.
...##... ....##.. ...##... ...##... .##..##. .##...#. ######## .######. ...##... ...##... ##....## .#....#.
...##... ....#... ...##... ...##... .##..##. .##..##. ...##... ...#.... ..####.. ..####.. ##....## .#....#.
..##.... ...##... ...##... ...##... .##..##. ..##.##. ...##... ...#.... .##..##. .##..##. ######## .#....#.
..##.... ...#.... ..####.. ...##... ..####.. ...###.. ...##... ........ ##....## .#....#. ######## .######.
"""
_NAMES = [f"{size} {name}" for name in ("seven", "one", "zero", "plus", "cross", "box") for size in ("bold", "slim")]
_COLUMNS = zip(*(line.split() for line in _SHEET.strip().splitlines()), strict=True)
_PIXELS = {
    name: [[16 * (mark == "#") for mark in row] for row in rows] for name, rows in zip(_NAMES, _COLUMNS, strict=True)
}


def draw(*names: str) -> np.ndarray:
    """Pictures such as "bold seven" and "slim plus", as float32 [batch, 1, 8, 8]."""
    return np.array([[_PIXELS[name]] for name in names], np.float32)


def server_address(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    return parser.parse_args().server
