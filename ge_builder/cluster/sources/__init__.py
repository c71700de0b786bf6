"""Where devices and their addresses come from: the driver's tools and files, and a platform's worker files."""
