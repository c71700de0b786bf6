"""What `ge-builder precheck` runs. The command and its report are the interface; nothing here is public."""
