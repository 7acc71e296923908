"""Storing data frames: numbers as arrays, so that they come back exactly, and text as JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.core.storage import Arrays


def to_stored(frames: Mapping[str, pd.DataFrame]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    layout: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    for name, frame in frames.items():
        numeric = {column for column in frame if pd.api.types.is_numeric_dtype(frame[column])}
        layout[name] = {column: None if column in numeric else frame[column].tolist() for column in frame}
        arrays |= {f"{name}/{column}": frame[column].to_numpy() for column in numeric}
    return layout, arrays


def from_stored(layout: Mapping[str, Any], arrays: Arrays) -> dict[str, pd.DataFrame]:
    return {
        name: pd.DataFrame(
            {column: arrays[f"{name}/{column}"] if text is None else text for column, text in own.items()}
        )
        for name, own in layout.items()
    }
