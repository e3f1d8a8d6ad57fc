"""What the job's data files show before any batch has been made of them."""

from pathlib import Path
from typing import Any

import pyarrow.parquet

_ROWS_AT_ONCE = 64


def media_in_data(job: dict[str, Any]) -> str | None:
    """Names a column of images or videos that is not empty. It reads only local Parquet files."""
    if job["data.custom_cls.path"]:  # that class may pass over any column
        return None
    given = job["data.train_files"] or []
    paths = (Path(name).expanduser() for name in ([given] if isinstance(given, str) else given))
    keys = [job["data.image_key"] or "images", job["data.video_key"] or "videos"]
    for path in (path for path in paths if path.suffix == ".parquet" and path.is_file()):
        with pyarrow.parquet.ParquetFile(path) as file:
            for key in (key for key in keys if key in file.schema_arrow.names):
                parts = file.iter_batches(_ROWS_AT_ONCE, columns=[key])
                if any(any(part[key].to_pylist()) for part in parts):
                    return f"The column {key!r} of {path} is not empty"
    return None
