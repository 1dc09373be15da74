"""Fixtures for the tests of saved output."""

import os

import pytest


@pytest.fixture
def save(tmp_path):
    def save(text, name="saved.txt", minutes=0):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (1769860800 + 60 * minutes,) * 2)
        return tmp_path / name

    return save
