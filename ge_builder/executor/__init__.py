"""Run graphs: as one rank of a job, as all ranks in one process, or through CANN. Internal."""
