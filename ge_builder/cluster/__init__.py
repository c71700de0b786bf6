"""Rank tables, devices and the launcher. Nothing here knows of graphs."""

from ge_builder.cluster.devices import logical_device_id, rank_environment, visible_devices
from ge_builder.cluster.job_folder import untag_stdout
from ge_builder.cluster.table import Rank, RankTable
from ge_builder.cluster.tables.findings import Finding

__all__ = ["Finding", "Rank", "RankTable", "logical_device_id", "rank_environment", "untag_stdout", "visible_devices"]
