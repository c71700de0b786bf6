"""The package's `logging` logger, driven by CANN's log variables."""

from __future__ import annotations

import logging
import os
import sys

logger = logging.getLogger("ge_builder")

_LEVELS = {"0": logging.DEBUG, "1": logging.INFO, "2": logging.WARNING, "3": logging.ERROR, "4": logging.CRITICAL + 1}
_handler: logging.Handler | None = None


def configure(rank: int | None = None) -> None:
    """Apply the log variables. With none of them set, the logger is left to the program's own configuration."""
    global _handler
    level = os.environ.get("ASCEND_GLOBAL_LOG_LEVEL")
    to_stdout = os.environ.get("ASCEND_LOG_PRINT_TO_STDOUT", os.environ.get("ASCEND_SLOG_PRINT_TO_STDOUT"))
    if _handler is not None:
        logger.removeHandler(_handler)
        logger.setLevel(logging.NOTSET)
        _handler = None
    if level is None and to_stdout is None:
        return
    _handler = logging.StreamHandler(sys.stdout if (to_stdout or "").strip() == "1" else sys.stderr)
    _handler.setFormatter(
        logging.Formatter(
            "[%(levelname)s] GE(rank %(ge_rank)s) %(asctime)s %(message)s",
            defaults={"ge_rank": os.environ.get("RANK_ID", "0") if rank is None else rank},
        )
    )
    logger.addHandler(_handler)
    logger.setLevel(_LEVELS.get((level or "").strip(), logging.ERROR))


configure()
