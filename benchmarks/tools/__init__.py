"""Files as mainstream tools write them, each made once into the user's cache folder."""

from benchmarks.tools import language, quantised, seq2seq, tabular, vision

FILES = {file.name: file for family in (language, quantised, seq2seq, vision, tabular) for file in family.FILES}
