"""The converters of torch's operators. Importing this package enters them in the table."""

from ge_builder.importers.pytorch.converters import (  # noqa: F401
    collectives,
    creation,
    elementwise,
    images,
    indexing,
    layers,
    reductions,
    shapes,
)
